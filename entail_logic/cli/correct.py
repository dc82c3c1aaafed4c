"""The `correct` command."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import entail_logic as el
from entail_logic.cli import options
from entail_logic.utils.limits import Limits


class IntervalDecision(StrEnum):
    """The values of --decide."""

    marginal = "marginal"
    sequence = "sequence"


def _create_interval_option(name: str, help: str) -> Any:
    return typer.Option(name, help=help, rich_help_panel="Intervals, in place of PROBABILITIES")


@options.add_limit_options
@options.add_reading_options(probabilities=True)
def correct(
    rules: Annotated[list[Path], options.RULES_OPTION],
    probabilities: Annotated[
        list[str] | None,
        typer.Argument(help=f"{options.SCORES_HELP} For a fit on several models, NAME=FILE each."),
    ] = None,
    output: options.Destination = Path("-"),
    given: options.GivenFile = None,
    decisions: Annotated[
        bool, typer.Option("--decisions", help="Write 0 and 1, aimed at the fitted metric.")
    ] = False,
    most_probable: Annotated[
        bool, typer.Option("--most-probable", help="Write the best label set, as 0 and 1.")
    ] = False,
    log_probability: Annotated[
        bool, typer.Option("--log-probability", help="Add how well each row agrees with the rules.")
    ] = False,
    circuit: Annotated[
        bool,
        typer.Option("--circuit", help="Use ProbLog's reading, even for a taxonomy."),
    ] = False,
    zeros: options.Zeros = options.ZeroChoice.score,
    labels: options.Labels = None,
    lower: Annotated[Path | None, _create_interval_option("--lower", "The lower bounds.")] = None,
    upper: Annotated[Path | None, _create_interval_option("--upper", "The upper bounds.")] = None,
    decide: Annotated[
        IntervalDecision,
        _create_interval_option("--decide", "Decide each label by its own bounds or by label set."),
    ] = IntervalDecision.marginal,
    threads: options.Threads = None,
    scheduler: options.Scheduler = None,
    *,
    limits: Limits,
    reading: options.ReadingOptions,
) -> None:
    """Make probabilities obey the rules. Other columns pass through unchanged.

    \b
    Examples:
      entail-logic correct scores.csv --rules rules.pl -o corrected.csv
      entail-logic correct scores.csv --rules rules.pl --given confirmed.csv --decisions -o out.xlsx
      entail-logic correct linear=a.csv encoder=b.csv --rules combined.pl -o corrected.csv
      entail-logic correct --lower low.csv --upper high.csv --rules rules.pl -o bounds.csv
      entail-logic correct scores/ --rules rules.pl -o corrected/ --scheduler tcp://127.0.0.1:8786
    """
    if bool(probabilities) == bool(lower) or bool(lower) != bool(upper):
        raise typer.BadParameter("give PROBABILITIES, or else both --lower and --upper")
    are_zeros_absent = zeros is options.ZeroChoice.absent
    if lower and any(
        [most_probable, decisions, log_probability, given, scheduler, are_zeros_absent]
    ):
        raise typer.BadParameter(
            "intervals take no --most-probable, --decisions, --log-probability, "
            "--given, --zeros or --scheduler"
        )

    keywords = reading.get_score_options()
    keywords |= {"labels": labels, "limits": limits, "threads": threads}
    if lower and upper:
        by_sequence = decide is IntervalDecision.sequence
        keywords["circuit"] = circuit
        el.correct_interval_files(rules, lower, upper, output, by_sequence=by_sequence, **keywords)
    elif probabilities:
        keywords |= {"most_probable": most_probable, "log_probability": log_probability}
        keywords |= {
            "decisions": decisions,
            "circuit": circuit,
            "given": given,
            "zeros": zeros.value,
        }
        files = options.parse_score_files(probabilities)
        el.correct_file(rules, files.get("", files), output, scheduler=scheduler, **keywords)
