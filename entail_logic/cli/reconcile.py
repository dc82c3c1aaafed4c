"""The `reconcile` command."""

from pathlib import Path
from typing import Annotated

import typer

import entail_logic as el
from entail_logic.cli import options
from entail_logic.utils.limits import Limits


@options.add_limit_options
@options.add_reading_options(probabilities=True)
def reconcile(
    probabilities: Annotated[Path, typer.Argument(help=options.SCORES_HELP)],
    rules: Annotated[list[Path], options.RULES_OPTION],
    output: options.Destination = Path("-"),
    given: options.GivenFile = None,
    decisions: Annotated[
        bool, typer.Option("--decisions", help="Write 0 and 1 that break no hard rule.")
    ] = False,
    zeros: options.Zeros = options.ZeroChoice.score,
    labels: options.Labels = None,
    threads: options.Threads = None,
    scheduler: options.Scheduler = None,
    *,
    limits: Limits,
    reading: options.ReadingOptions,
) -> None:
    """Write the nearest scores that obey a taxonomy or other hard rules, of any size.

    \b
    Examples:
      entail-logic reconcile scores.csv --rules taxonomy.tsv -o reconciled.csv
      entail-logic reconcile top50.tsv.gz --rules hp.obo.gz --decisions -o labels.tsv.gz
    """
    keywords = reading.get_score_options()
    keywords |= {"given": given, "decisions": decisions, "zeros": zeros.value, "labels": labels}
    keywords |= {"limits": limits, "threads": threads, "scheduler": scheduler}
    el.reconcile_file(rules, probabilities, output, **keywords)
