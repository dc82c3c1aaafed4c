"""The options that configure a fit, shared by the commands that train or load a model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import typer


def _create_credal_option(name: str, help: str) -> Any:
    return typer.Option(name, help=help, rich_help_panel="The credal classifier")


ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="A file that `fit` wrote.")]
EstimatorOption = Annotated[
    Literal["forest", "logistic", "boosting"] | None,
    typer.Option("--estimator", help="Each label's classifier. Default: forest."),
]
MethodOption = Annotated[
    Literal["calibrated", "paper"] | None,
    typer.Option(
        "--method",
        help="Mine the rules that should hold on new rows, or all of them, as in the paper. "
        "Default: calibrated.",
    ),
]
MinExclusionSupportOption = Annotated[
    int | None,
    typer.Option(
        "--min-exclusion-support",
        min=1,
        metavar="N",
        help="The minimum number of rows for each member of a mined exclusion.",
    ),
]
MetricOption = Annotated[
    Literal["f1", "macro_f1", "exact"] | None,
    typer.Option(
        "--metric", help="What decisions maximize. Default: f1; a refit keeps its target."
    ),
]
PrecisionOption = Annotated[
    float | None, typer.Option("--precision", help="Maximize recall at this precision, below 1.")
]
KeepRowsOption = Annotated[
    bool,
    typer.Option("--keep-rows", help="Store each training row's labels and scores, for `refit`."),
]
SeedOption = Annotated[int, typer.Option("--seed", min=0, max=2**32 - 1, help="The random seed.")]
TrustOption = Annotated[
    list[str] | None,
    typer.Option("--trust", metavar="TYPE", help="Also load this type, which may run code."),
]
CredalOption = Annotated[
    bool,
    _create_credal_option("--credal", "Use it: no rules, and each label may be left undecided."),
]
PriorStrengthOption = Annotated[
    float | None,
    _create_credal_option("--s", "The prior's strength in rows; more decides less. Default: 1."),
]
IdmOption = Annotated[
    Literal["global", "local"] | None,
    _create_credal_option(
        "--idm", "The imprecise Dirichlet model; local decides less. Default: global."
    ),
]
EpsOption = Annotated[
    float | None,
    _create_credal_option("--eps", "The fraction of the prior that is uniform. Default: 0."),
]
PlotOption = Annotated[
    Path | None, _create_credal_option("--plot", "Plot the results to a .png, .svg or .pdf file.")
]


def drop_unset(**options: Any) -> dict[str, Any]:
    """Return the options that were given, so that the library's defaults apply to the others."""
    return {name: value for name, value in options.items() if value is not None}


def reject_unused_options(
    is_credal: bool, credal_options: Mapping[str, object], rule_options: Mapping[str, object]
) -> None:
    """Refuse an option that has no parameter in the library call that --credal selects."""
    for name, value in (rule_options if is_credal else credal_options).items():
        if value is not None and value is not False:
            flag = f"--{name.replace('_', '-')}"
            problem = "does not go with --credal. Omit one." if is_credal else "needs --credal."
            raise typer.BadParameter(f"{flag} {problem}")
