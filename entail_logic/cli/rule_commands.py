"""The commands that create and inspect rule files: demo, mine, check, explain and export."""

import warnings
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

import entail_logic as el
from entail_logic.cli import model_options, options
from entail_logic.cli.console import format_message, print_message
from entail_logic.utils.errors import format_count, format_names
from entail_logic.utils.files import validate_output_path
from entail_logic.utils.limits import Limits
from entail_logic.utils.names import split_commas

_RuleArguments = Annotated[
    list[Path], typer.Argument(metavar="RULES", help="Rule files, used together.")
]


def show_demo(
    output: Annotated[
        Path, typer.Option("-o", "--output", help="The directory for the rule file and its inputs.")
    ] = Path("entail-demo"),
) -> None:
    """See rules improve a classifier, and get a rule file to edit. Nothing is downloaded.

    \b
    Examples:
      entail-logic demo
      entail-logic demo -o playground
    """
    from entail_logic.analysis.demo import run_demo

    for paragraph in run_demo(output):
        print(paragraph, end="\n\n", flush=True)


@options.add_limit_options
@options.add_reading_options(labels=True, probabilities=True)
def mine_rules(
    data: options.Data,
    output: Annotated[
        Path, typer.Option("-o", "--output", help="The rule file to write or update; - prints it.")
    ] = Path("-"),
    probabilities: Annotated[
        list[str] | None,
        typer.Option(
            "--probabilities",
            metavar="[NAME=]FILE",
            help="A model's held-out scores. To combine several models, repeat it with names.",
        ),
    ] = None,
    rules: options.RuleFiles = None,
    method: model_options.MethodOption = None,
    kinds: Annotated[
        str | None, typer.Option(help="Any of implies, exclusive, at_least_one. Default: all.")
    ] = None,
    min_support: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="The minimum number of rows that support a rule. Default: 2."
        ),
    ] = None,
    min_exclusion_support: model_options.MinExclusionSupportOption = None,
    no_mine: Annotated[
        bool, typer.Option("--no-mine", help="Keep the rules and only fit their weights.")
    ] = False,
    metric: model_options.MetricOption = None,
    precision: model_options.PrecisionOption = None,
    no_check_scores: options.NoCheckScores = False,
    threads: options.Threads = None,
    scheduler: options.Scheduler = None,
    *,
    reading: options.ReadingOptions,
    limits: Limits,
) -> None:
    """Find the rules among labels and, given held-out probabilities, fit their weights.

    Mining into an existing file keeps your lines, your comments and its decision target, and omits
    the rules that you deleted. Rows that have labels but no scores are mined too.

    \b
    Examples:
      entail-logic mine tags.csv --probabilities scores.csv -o rules.pl
      entail-logic mine tags.csv --probabilities scores.csv -o rules.pl --no-mine
      entail-logic mine tags.csv --probabilities old=a.csv --probabilities new=b.csv -o rules.pl
      entail-logic mine tags.csv --rules domain.pl --method paper -o rules.pl
      entail-logic mine tags/ -o rules.pl --scheduler tcp://127.0.0.1:8786
    """
    if scheduler and (probabilities or len(data) > 1):
        raise typer.BadParameter("--scheduler takes one directory, and no --probabilities.")

    from entail_logic.estimators.mine_into import learn_rules, validate_mining_options
    from entail_logic.rules.loader import to_rules
    from entail_logic.rules.updates import RuleFileUpdate

    rules, is_printed = rules or [], output == Path("-")
    parameters: dict[str, Any] = model_options.drop_unset(
        rules=rules,
        mine=not no_mine,
        method=method,
        kinds=None if kinds is None else kinds.replace(",", " ").split(),
        min_support=min_support,
        min_exclusion_support=min_exclusion_support,
        metric=metric,
        precision=precision,
        check_scores=not no_check_scores,
        limits=limits,
        threads=threads,
    )
    score_files = options.parse_score_files(probabilities or [])
    validate_mining_options(bool(score_files), **parameters)
    input_files = [*reading.list_input_files(data), *score_files.values()]
    validate_output_path(output, *input_files, writes_rules=True)
    with ExitStack() as stack:
        if scheduler:
            from entail_logic.io.jobs.cluster import connect_to_cluster, load_partitioned_labels

            stack.enter_context(connect_to_cluster(scheduler))
            P = None
            Y = load_partitioned_labels(
                data[0],
                lambda file: reading.load_dataset(file, None).labels,
                reading.get_value_map(),
                reading.get_row_filter(),
            )
        else:
            known_rules = (
                to_rules(rules) if is_printed else RuleFileUpdate(output).load_rules(rules)
            )
            dataset = reading.load_dataset(data, known_rules)
            P, Y, parameters["Y_train"] = _load_model_scores(
                score_files, dataset, known_rules, reading
            )
        if is_printed:
            typer.echo(learn_rules(Y, P, **parameters).text().encode(), nl=False)
        else:
            changes = el.mine_into(output, Y, P, **parameters)
            print_message(f"{changes}\nWrote {output}: {changes.rules.summary()}.".lstrip())


def _load_model_scores(
    files: dict[str, Path], dataset: el.Dataset, rules: el.Rules, reading: options.ReadingOptions
) -> tuple[Any, Any, Any]:
    """Return the scores, the labels of the rows that any model scores, and the other labels."""
    if not files or "" in files:
        return reading.load_scores(files.get(""), dataset, rules)
    loaded = {
        name: reading.load_scores(path, dataset, rules, partial=True)
        for name, path in files.items()
    }
    scores = {name: model_scores for name, (model_scores, _, _) in loaded.items()}
    labels = dataset.label_matrix
    is_scored = labels.index.isin([row for _, scored, _ in loaded.values() for row in scored.index])
    unscored = None if is_scored.all() else labels.take((~is_scored).nonzero()[0])
    return scores, labels.take(is_scored.nonzero()[0]), unscored


@options.add_limit_options
@options.add_reading_options(labels=True)
def check_rules(
    rules: _RuleArguments,
    data: Annotated[
        list[Path] | None,
        typer.Option("--data", help="Labelled rows, to find those that break a rule."),
    ] = None,
    numbers: Annotated[
        bool,
        typer.Option(
            "--numbers", help="Also count the rows of each rule, and correct the file's own row."
        ),
    ] = False,
    threads: options.Threads = None,
    *,
    reading: options.ReadingOptions,
    limits: Limits,
) -> None:
    """Say whether rule files can be used, and find what is probably not intended.

    Exits with 1 if there are errors, and with 0 if there are only warnings.

    \b
    Examples:
      entail-logic check rules.pl domain.pl
      entail-logic check rules.pl --data tags.csv --numbers
      entail-logic check domain.pl --labels cat,dog,animal
    """
    if data:
        known_rules = None
        # The rules only supply the labels' spellings here. `check` reports their errors.
        with suppress(el.EntailError), warnings.catch_warnings(action="ignore"):
            known_rules = el.load_rules(rules)
        Y = reading.load_dataset(data, known_rules).label_matrix
        report = el.check(rules, Y=Y, limits=limits, threads=threads)
    else:
        labels = split_commas(reading.labels) or None
        report = el.check(rules, labels=labels, limits=limits, threads=threads)
    typer.echo(report.verdict)
    for error in report.errors:
        print_message(f"\nError: {error}")
    for paragraph in [*report.format_findings(), *(report.format_tables() if numbers else ())]:
        typer.echo(f"\n{format_message(paragraph)}")
    raise typer.Exit(0 if report.ok else 1)


@options.add_limit_options
@options.add_reading_options(probabilities=True)
def explain_label(
    rules: Annotated[list[Path], options.RULES_OPTION],
    label: Annotated[str, typer.Option("--label", help="The label to explain.")],
    probabilities: Annotated[
        Path | None, typer.Argument(help="A table of scores. Default: the rule file's own row.")
    ] = None,
    row: Annotated[
        int | None, typer.Option("--row", min=0, help="The row's index, counting from 0.")
    ] = None,
    row_id: Annotated[str | None, typer.Option("--row-id", help="Or the row's id.")] = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="Write the row as a ProbLog program.")
    ] = None,
    labels: options.Labels = None,
    given: options.GivenFile = None,
    threads: options.Threads = None,
    *,
    reading: options.ReadingOptions,
    limits: Limits,
) -> None:
    """Attribute one label's change in one row to calibration, other scores and each rule.

    \b
    Examples:
      entail-logic explain scores.csv --rules rules.pl --row 0 --label water
      entail-logic explain scores.csv --rules rules.pl --row-id 017 --label water -o row.pl
    """
    if row is not None and row_id is not None:
        raise typer.BadParameter("give --row or --row-id, not both")
    if probabilities is None and (row is not None or row_id is not None or labels or given):
        raise typer.BadParameter("--row, --row-id, --labels and --given need PROBABILITIES")

    from entail_logic.io.scores.loader import load_row

    validate_output_path(output, *rules, probabilities, given, writes_rules=True)
    if probabilities:
        score_options = reading.get_score_options()
        loaded = load_row(probabilities, rules, labels, row, row_id, given, **score_options)
        explanation = el.explain(
            loaded.rules, loaded.scores, label, given=loaded.given, limits=limits, threads=threads
        )
    else:
        explanation = el.explain(rules, None, label, limits=limits, threads=threads)
    typer.echo(explanation)
    if output:
        explanation.save(output)
        print_message(f"Wrote {output}. To check it in stock ProbLog, run: problog {output} -k sdd")


@options.add_limit_options
@options.add_hierarchy_options
def export_onnx_model(
    rules: _RuleArguments,
    output: options.Output,
    labels: Annotated[
        list[str] | None,
        typer.Option("--labels", help="The labels in the order of the scores' columns: a,b,c."),
    ] = None,
    decisions: Annotated[
        bool,
        typer.Option("--decisions", help="Also output 0 and 1, as `correct --decisions` does."),
    ] = False,
    leaks: Annotated[
        bool, typer.Option("--leaks", help="Take scores for the leaks, after the labels'.")
    ] = False,
    opset: Annotated[
        int | None,
        typer.Option(help="The ONNX opset; match any model that you compose it with. Default: 17."),
    ] = None,
    threads: options.Threads = None,
    *,
    limits: Limits,
) -> None:
    """Write rules and their weights as an ONNX model, which runs without this package.

    \b
    Examples:
      entail-logic export rules.pl -o rules.onnx
      entail-logic export rules.pl --decisions -o rules.onnx
    """
    columns = el.export_onnx(
        rules,
        output,
        split_commas(labels) or None,
        decisions=decisions,
        leaks=leaks,
        limits=limits,
        threads=threads,
        **model_options.drop_unset(opset=opset),
    )
    score_count = format_count(len(columns), "score")
    print_message(f"Wrote {output}. It takes {score_count} a row: {format_names(columns)}.")
