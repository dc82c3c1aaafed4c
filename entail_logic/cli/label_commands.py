"""The commands that analyse a labelled data set: audit and report."""

from pathlib import Path
from typing import Annotated

import typer

import entail_logic as el
from entail_logic.cli import model_options, options
from entail_logic.cli.console import print_message
from entail_logic.utils.files import validate_output_path
from entail_logic.utils.limits import Limits


@options.add_limit_options
@options.add_reading_options(labels=True, probabilities=True)
def audit_labels(
    data: options.Data,
    output: options.Output = Path("-"),
    rules: options.RuleFiles = None,
    probabilities: options.Probabilities = None,
    no_mine: Annotated[bool, typer.Option("--no-mine", help="Use only your rules.")] = False,
    tolerance: Annotated[
        float, typer.Option(help="The largest fraction of a mined rule's rows that may break it.")
    ] = 0.05,
    min_score: Annotated[
        float,
        typer.Option(help="With --probabilities, the minimum probability of an error to list."),
    ] = 0.01,
    no_check_scores: options.NoCheckScores = False,
    threads: options.Threads = None,
    *,
    reading: options.ReadingOptions,
    limits: Limits,
) -> None:
    """List the labels that are probably wrong, most likely first.

    With probabilities, every cell is ranked. Without, it lists the smallest repair of each row
    that breaks a rule. Rows are named by their id or, if the file has none, counted from 0.

    \b
    Examples:
      entail-logic audit tags.csv -o suspects.csv
      entail-logic audit tags.csv --rules domain.pl --probabilities scores.csv
    """
    validate_output_path(output, *reading.list_input_files(data), probabilities, *(rules or ()))
    user_rules = el.load_rules(rules) if rules else None
    dataset = reading.load_dataset(data, user_rules)
    scores, labels, unscored_labels = reading.load_scores(probabilities, dataset, user_rules)
    if unscored_labels:
        print_message(f"Left out the {len(unscored_labels.index):,} rows that have no scores.")
    suspects = el.audit(
        labels,
        user_rules,
        scores,
        mine=not no_mine,
        tolerance=tolerance,
        min_score=min_score,
        check_scores=not no_check_scores,
        limits=limits,
        threads=threads,
    )
    el.write_table(suspects, output, for_spreadsheets=True)


@options.add_limit_options
@options.add_reading_options(labels=True, probabilities=True)
def write_report(
    data: Annotated[
        list[Path] | None, typer.Argument(help="True labels. A .pl file here counts as --rules.")
    ] = None,
    output: options.Output = Path("report.html"),
    rules: options.RuleFiles = None,
    probabilities: options.Probabilities = None,
    svg: Annotated[
        bool, typer.Option("--svg", help="Also write the graph and plots, beside the page.")
    ] = False,
    metric: model_options.MetricOption = None,
    no_check_scores: options.NoCheckScores = False,
    threads: options.Threads = None,
    *,
    reading: options.ReadingOptions,
    limits: Limits,
) -> None:
    """Write one web page with the rule graph, the evidence, and the gain from correcting.

    Without --rules, the rules are mined from the data.

    \b
    Examples:
      entail-logic report rules.pl -o report.html
      entail-logic report tags.csv --rules rules.pl --probabilities scores.csv --svg
    """
    label_files = [path for path in data or [] if path.suffix != ".pl"]
    rule_files = [path for path in data or [] if path.suffix == ".pl"] + (rules or [])
    if probabilities and not label_files:  # reading the scores needs the labels' names
        raise typer.BadParameter("--probabilities needs a file of true labels to score against.")
    validate_output_path(output, *reading.list_input_files(label_files), probabilities, *rule_files)
    user_rules = el.load_rules(rule_files) if rule_files else None
    scores = labels = unscored_labels = None
    if label_files:
        dataset = reading.load_dataset(label_files, user_rules)
        scores, labels, unscored_labels = reading.load_scores(probabilities, dataset, user_rules)
    input_files = label_files or rule_files
    page = el.report(
        user_rules,
        labels,
        scores,
        title=f"Label rules: {input_files[0].name}" if input_files else "Label rules",
        Y_train=unscored_labels,
        check_scores=not no_check_scores,
        limits=limits,
        threads=threads,
        **model_options.drop_unset(metric=metric),
    )
    page.save(output)
    print_message(f"Wrote {output}.")
    if svg:
        for name, picture in page.pictures.items():
            path = output.with_name(f"{output.stem}-{name}.svg")
            picture.save(path)
            print_message(f"Wrote {path}.")
