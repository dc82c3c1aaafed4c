"""The commands that train and use models: fit, predict, rules, refit and evaluate."""

from pathlib import Path
from typing import Annotated, Any

import typer

import entail_logic as el
from entail_logic.cli import model_options, options
from entail_logic.cli.console import print_message
from entail_logic.cli.model_options import drop_unset, reject_unused_options
from entail_logic.utils.files import validate_output_path, write_atomically
from entail_logic.utils.limits import Limits


@options.add_reading_options(labels=True)
@options.add_limit_options
def fit_model(
    data: options.Data,
    output: options.Output,
    rules: options.RuleFiles = None,
    no_mine: Annotated[bool, typer.Option("--no-mine", help="Use only your rules.")] = False,
    method: model_options.MethodOption = None,
    min_exclusion_support: model_options.MinExclusionSupportOption = None,
    estimator: model_options.EstimatorOption = None,
    metric: model_options.MetricOption = None,
    precision: model_options.PrecisionOption = None,
    keep_rows: model_options.KeepRowsOption = False,
    credal: model_options.CredalOption = False,
    s: model_options.PriorStrengthOption = None,
    idm: model_options.IdmOption = None,
    eps: model_options.EpsOption = None,
    seed: model_options.SeedOption = 0,
    threads: options.Threads = None,
    *,
    reading: options.ReadingOptions,
    limits: Limits,
) -> None:
    """Train a classifier for each label, mine rules, fit their weights, and save the model.

    \b
    Examples:
      entail-logic fit photos.csv -o photos.model
      entail-logic fit photos.csv --rules domain.pl --estimator logistic -o photos.model
      entail-logic fit photos.csv --credal -o credal.model
    """
    credal_parameters = drop_unset(s=s, idm=idm, eps=eps)
    parameters = drop_unset(
        method=method,
        metric=metric,
        precision=precision,
        min_exclusion_support=min_exclusion_support,
    )
    other_options = drop_unset(
        rules=rules, no_mine=no_mine, estimator=estimator, keep_rows=keep_rows
    )
    reject_unused_options(credal, credal_parameters, parameters | other_options)

    from entail_logic.estimators.workflow import create_estimator, fit_dataset, get_features
    from entail_logic.persistence.models import validate_keep_rows

    validate_output_path(output, *reading.list_input_files(data), *(rules or ()))
    user_rules = el.load_rules(rules) if rules else None
    dataset = reading.load_dataset(data, user_rules)
    model: el.NaiveCredalClassifier | el.EntailClassifier
    if credal:
        model = el.NaiveCredalClassifier(**credal_parameters)
    else:
        model = el.EntailClassifier(
            create_estimator(estimator, get_features(dataset), seed),
            rules=None if user_rules is None else el.load_rules(user_rules, labels=dataset.labels),
            mine=not no_mine,
            n_jobs=threads or -1,
            random_state=seed,
            limits=limits,
            threads=threads,
            **parameters,
        )
    # Both of these fail before training, which can take long.
    validate_keep_rows(model, keep_rows)
    with write_atomically(output) as temporary_path:
        fit_dataset(model, dataset)
        el.save_model(model, temporary_path, keep_rows=keep_rows)
    print_message(
        f"Wrote {output}: {len(dataset.labels):,} labels, {len(dataset.feature_names):,} features."
    )


@options.add_reading_options()
@options.add_limit_options
def predict_labels(
    model: model_options.ModelArgument,
    data: options.Data,
    output: options.Output = Path("-"),
    most_probable: Annotated[
        bool, typer.Option("--most-probable", help="Write each row's best label set, as 0 and 1.")
    ] = False,
    decisions: Annotated[
        bool, typer.Option("--decisions", help="Write 0 and 1, for the fit's decision target.")
    ] = False,
    given: options.GivenFile = None,
    trust: model_options.TrustOption = None,
    threads: options.Threads = None,
    *,
    reading: options.ReadingOptions,
    limits: Limits,
) -> None:
    """Predict the labels of new rows with a saved model.

    Writes corrected probabilities or, for a credal model, 1, 0 and -1 for undecided.

    \b
    Examples:
      entail-logic predict photos.model new.csv -o probabilities.csv
      entail-logic predict photos.model new.csv --decisions -o labels.csv
    """
    if decisions and most_probable:
        raise typer.BadParameter("--decisions does not go with --most-probable. Omit one.")

    from entail_logic.persistence.prediction import ModelQuery, Predictor

    query: ModelQuery = "correct"
    if decisions:
        query = "decide"
    elif most_probable:
        query = "most_probable"
    validate_output_path(output, model, given, *data)
    predictor = Predictor(model, trusted=trust or (), limits=limits, threads=threads)
    features = reading.load_features(data, predictor.feature_names)
    given_labels = (
        None if given is None else reading.load_given(given, predictor.labels).label_matrix
    )
    el.write_table(predictor.predict_table(features, query, given_labels), output)


def export_model_rules(model: model_options.ModelArgument, output: options.Output) -> None:
    """Write a saved model's rule file, to read or to edit. `refit` puts it back.

    \b
    Examples:
      entail-logic rules photos.model -o photos.pl
    """
    from entail_logic.persistence.archive import export_rules

    validate_output_path(output, model, writes_rules=True)
    export_rules(model, output)
    print_message(f"Wrote {output}.")


@options.add_reading_options(labels=True)
@options.add_limit_options
def refit_model(
    model: model_options.ModelArgument,
    output: options.Output,
    data: Annotated[
        list[Path] | None,
        typer.Argument(metavar="DATA", help="The training data, to fit the weights on."),
    ] = None,
    rules: Annotated[
        list[Path] | None,
        typer.Option("--rules", help="The model's new rules. Repeat it for several files."),
    ] = None,
    metric: model_options.MetricOption = None,
    precision: model_options.PrecisionOption = None,
    keep_rows: model_options.KeepRowsOption = False,
    trust: model_options.TrustOption = None,
    threads: options.Threads = None,
    *,
    reading: options.ReadingOptions,
    limits: Limits,
) -> None:
    """Replace a saved model's rules or its decision target, and keep its classifiers.

    The weights are fitted again on DATA, or on the rows that `fit --keep-rows` stored. With
    neither, they follow the edit.

    \b
    Examples:
      entail-logic rules photos.model -o photos.pl
      entail-logic refit photos.model --rules photos.pl -o edited.model
      entail-logic refit photos.model photos.csv --metric macro_f1 -o macro.model
    """
    from entail_logic.estimators.workflow import refit_dataset

    validate_output_path(output, *reading.list_input_files(data or ()), *(rules or ()))
    estimator = el.load_model(model, trusted=trust or (), limits=limits, threads=threads)
    dataset = reading.load_dataset(data, getattr(estimator, "rules_", None)) if data else None
    refit_dataset(estimator, rules, dataset, metric, precision)
    el.save_model(estimator, output, keep_rows=keep_rows)
    if estimator.held_out_ is not None and not (keep_rows or data):
        print_message(f"Wrote {output}, without the training rows: --keep-rows keeps them.")
    else:
        print_message(f"Wrote {output}.")


@options.add_limit_options
@options.add_reading_options(labels=True, probabilities=True)
def evaluate_model(
    data: options.Data,
    probabilities: options.Probabilities = None,
    rules: options.RuleFiles = None,
    estimator: model_options.EstimatorOption = None,
    folds: Annotated[
        int | None,
        typer.Option(
            "--folds", min=2, help="The number of folds. Default: 5, or 10 with --credal."
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="Also write the metrics of each label.")
    ] = None,
    credal: model_options.CredalOption = False,
    s: model_options.PriorStrengthOption = None,
    idm: model_options.IdmOption = None,
    eps: model_options.EpsOption = None,
    plot: model_options.PlotOption = None,
    seed: model_options.SeedOption = 0,
    threads: options.Threads = None,
    metric: model_options.MetricOption = None,
    no_check_scores: options.NoCheckScores = False,
    *,
    reading: options.ReadingOptions,
    limits: Limits,
) -> None:
    """Cross-validate correction against the raw scores, calibration and tuned thresholds.

    With --credal, measure how often each label is decided, and the accuracy where it is not.

    \b
    Examples:
      entail-logic evaluate photos.csv
      entail-logic evaluate tags.csv --probabilities scores.csv -o per_label.csv
      entail-logic evaluate photos.csv --credal --plot determinacy.png
    """
    credal_parameters = drop_unset(s=s, idm=idm, eps=eps)
    rule_options = drop_unset(
        probabilities=probabilities, rules=rules, estimator=estimator, metric=metric
    )
    reject_unused_options(credal, credal_parameters | {"plot": plot}, rule_options)
    if probabilities and estimator:
        raise typer.BadParameter("--estimator does not go with --probabilities. Omit one.")

    from entail_logic.estimators.workflow import create_estimator, get_features

    validate_output_path(output, *reading.list_input_files(data), probabilities, *(rules or ()))
    user_rules = el.load_rules(rules) if rules else None
    dataset = reading.load_dataset(data, user_rules)
    result: Any
    if credal:
        result = el.evaluate_credal(
            get_features(dataset),
            dataset.label_matrix,
            estimator=el.NaiveCredalClassifier(**credal_parameters),
            random_state=seed,
            **drop_unset(folds=folds),
        )
    else:
        X = None if probabilities else get_features(dataset)
        scores, labels, unscored_labels = reading.load_scores(probabilities, dataset, user_rules)
        result = el.evaluate(
            X,
            labels,
            probabilities=scores,
            estimator=None if X is None else create_estimator(estimator, X, seed),
            rules=user_rules,
            Y_train=unscored_labels,
            check_scores=not no_check_scores,
            threads=threads,
            n_jobs=threads or -1,
            limits=limits,
            random_state=seed,
            **drop_unset(metric=metric, folds=folds),
        )
    if output != Path("-"):
        print(result)
    if plot:
        result.plot(plot)
    if output:
        el.write_table(result.per_label.reset_index(names="label"), output, for_spreadsheets=True)
