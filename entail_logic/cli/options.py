"""The arguments and options that commands share, so that all read files in the same way.

The readers are imported when a command runs, so that `--help` stays fast.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import entail_logic as el
from entail_logic.utils.errors import ParameterError, format_names
from entail_logic.utils.limits import Limits

if TYPE_CHECKING:
    from entail_logic.io.datasets.loader import Dataset, Features
    from entail_logic.io.datasets.values import LabelValueMap
    from entail_logic.io.scores.loader import ScoredLabels
    from entail_logic.rules.ruleset import Rules
    from entail_logic.tables.reader import RowFilter

type Command = Callable[..., None]

_LABEL_OPTIONS = (
    *("labels", "tags", "separator", "verdict", "exact_tags"),
    *("empty_as_zero", "positive", "negative", "unknown"),
)
_SCORE_OPTIONS = ("logits", "percent", "prefix", "names", "label_column", "score_column")
_TABLE_OPTIONS = (
    *("id_column", "where", "delimiter", "skip_rows"),
    *("no_header", "no_quotes", "encoding", "sheet"),
)


class ZeroChoice(StrEnum):
    """The values of --zeros."""

    score = "score"
    absent = "absent"


def _create_reading_option(flag: str, help: str, **settings: Any) -> Any:
    panel = "Reading files"
    return typer.Option(flag, help=help, rich_help_panel=panel, show_default=False, **settings)


def _validate_positive(value: float | None) -> float | None:
    if value is not None and not value > 0:
        raise typer.BadParameter("must be above 0")
    return value


Data = Annotated[
    list[Path],
    typer.Argument(
        metavar="DATA...",
        help="CSV, Parquet, xlsx, JSON Lines, ARFF or sparse text. Several files are one set.",
    ),
]
Output = Annotated[Path, typer.Option("-o", "--output", help="The file to write.")]
Probabilities = Annotated[
    Path | None,
    typer.Option("--probabilities", help="A model's probabilities, wide or long."),
]
RULES_OPTION = typer.Option("--rules", help="A rule file. Repeat it to combine several.")
RuleFiles = Annotated[list[Path] | None, RULES_OPTION]
SCORES_HELP = "CSV, Parquet, xlsx, JSON or .npy, a directory of Parquet files, or - for stdin."
Destination = Annotated[
    Path, typer.Option("-o", "--output", help="The file or directory to write; - prints it.")
]
GivenFile = Annotated[
    Path | None, typer.Option("--given", help="A file of labels that are certain for some rows.")
]
Labels = Annotated[
    list[str] | None,
    typer.Option("--labels", help="The label columns, if the rules do not declare them."),
]
Zeros = Annotated[
    ZeroChoice, typer.Option("--zeros", help="Read an exact 0 as a score, or as an absent label.")
]
Scheduler = Annotated[
    str | None, typer.Option("--scheduler", help="A Dask scheduler's address, for a directory.")
]
NoCheckScores = Annotated[
    bool, typer.Option("--no-check-scores", help="Use even scores that seem not to fit the labels.")
]
Threads = Annotated[
    int | None, typer.Option("--threads", min=1, help="Use at most this many. Default: all cores.")
]
Seconds = Annotated[
    float | None,
    typer.Option("--seconds", callback=_validate_positive, help="The time limit for compiling."),
]
MemoryGb = Annotated[
    float | None,
    typer.Option(
        "--memory-gb", callback=_validate_positive, help="The memory limit for compiling."
    ),
]
_HIERARCHY_PARAMETER = inspect.Parameter(
    "hierarchy",
    inspect.Parameter.KEYWORD_ONLY,
    default=None,
    annotation=Annotated[
        list[str] | None,
        _create_reading_option(
            "--hierarchy",
            "How to read a taxonomy: first=parent or first=child; its fields id=, parent=, "
            "children=, name=, path= or levels=; separator=, delimiter=, skip_rows=, sheet= or "
            "encoding=. Repeat it.",
            metavar="KEY=VALUE",
        ),
    ],
)


@dataclass(frozen=True)
class ReadingOptions:
    """How to read a command's files. Each annotated field is one option."""

    labels: Annotated[
        list[str] | None,
        _create_reading_option("--labels", "The label columns: a,b,c or first:last or 'tag_*'."),
    ] = None
    tags: Annotated[
        str | None,
        _create_reading_option("--tags", "The column, or dotted path, that names a row's labels."),
    ] = None
    separator: Annotated[
        str | None, _create_reading_option("--separator", "What stands between two tags.")
    ] = None
    exact_tags: Annotated[
        bool, _create_reading_option("--exact-tags", 'Take tags as written: "Sea" is not "sea".')
    ] = False
    empty_as_zero: Annotated[
        bool, _create_reading_option("--empty-as-zero", "An empty label cell means no.")
    ] = False
    verdict: Annotated[
        str | None, _create_reading_option("--verdict", "The column that says if a tag is true.")
    ] = None
    positive: Annotated[
        list[str] | None, _create_reading_option("--positive", "Other cells that mean yes.")
    ] = None
    negative: Annotated[
        list[str] | None, _create_reading_option("--negative", "Cells that mean no, such as -1.")
    ] = None
    unknown: Annotated[
        list[str] | None,
        _create_reading_option("--unknown", "Cells that mean unknown: -1, ?, empty or unlisted."),
    ] = None
    logits: Annotated[bool, _create_reading_option("--logits", "The scores are logits.")] = False
    percent: Annotated[bool, _create_reading_option("--percent", "The scores are percentages.")] = (
        False
    )
    prefix: Annotated[
        str | None, _create_reading_option("--prefix", "What begins each score column's name.")
    ] = None
    names: Annotated[
        str | None,
        _create_reading_option("--names", "A bare matrix's labels: a,b,c or a file of them."),
    ] = None
    label_column: Annotated[
        str | None,
        _create_reading_option("--label-column", "The column, or dotted path, of listed labels."),
    ] = None
    score_column: Annotated[
        str | None,
        _create_reading_option("--score-column", "The column, or dotted path, of listed scores."),
    ] = None
    id_column: Annotated[
        str | None,
        _create_reading_option("--id", "The column that identifies a row, or several: file,start."),
    ] = None
    where: Annotated[
        list[str] | None,
        _create_reading_option(
            "--where",
            "Read only these rows, of each file that has the column. != negates, and * matches "
            "any characters. Repeat it.",
            metavar="COLUMN=VALUE",
        ),
    ] = None
    delimiter: Annotated[
        str | None,
        _create_reading_option("--delimiter", "The character between cells, or tab or space."),
    ] = None
    skip_rows: Annotated[
        int, _create_reading_option("--skip-rows", "The number of lines above the table.", min=0)
    ] = 0
    no_header: Annotated[
        bool,
        _create_reading_option("--no-header", "The first line is a row. Columns count from 1."),
    ] = False
    no_quotes: Annotated[
        bool, _create_reading_option("--no-quotes", "Double quotes are ordinary characters.")
    ] = False
    encoding: Annotated[
        str | None, _create_reading_option("--encoding", "Such as cp1252. Default: UTF-8.")
    ] = None
    sheet: Annotated[
        str | None, _create_reading_option("--sheet", "A workbook's sheet. Default: the first.")
    ] = None
    has_scores: bool = False  # a file of scores is read after the labels
    filtered_columns: set[str] = field(default_factory=set)  # of --where, that some file had

    def load_dataset(
        self, paths: Path | Sequence[Path], rules: Rules | Sequence[Path] | None = None
    ) -> Dataset:
        keywords = self._get_keywords(*_LABEL_OPTIONS, is_last_file=not self.has_scores)
        return el.load_dataset(paths, rules=rules, **keywords)

    def load_given(self, path: Path, labels: Sequence[str]) -> Dataset:
        from entail_logic.io.datasets.loader import load_given

        keywords = self._get_keywords(is_last_file=False) | {"skip_rows": 0}
        return load_given(path, labels, **keywords)

    def load_features(self, paths: Path | Sequence[Path], names: Sequence[str]) -> Features:
        return el.load_features(paths, names, **self._get_keywords())

    def load_scores(
        self, path: Path | None, dataset: Dataset, rules: Rules | None = None, partial: bool = False
    ) -> ScoredLabels:
        """Return the scores, the labels of their rows, and the labels of any other rows."""
        from entail_logic.io.scores.loader import ScoredLabels, load_scored_labels

        if path is None:
            return ScoredLabels(None, dataset.label_matrix, None)
        keywords = self.get_score_options() | {"skip_rows": 0}  # which was for the labels
        return load_scored_labels(path, dataset, rules, partial, **keywords)

    def list_input_files(self, paths: Sequence[Path]) -> list[Path]:
        """Return every file that `load_dataset` reads, so that no output replaces one."""
        from entail_logic.io.datasets.sparse_formats import find_mulan_file

        named = [Path(name) for name in self.labels or () if name.lower().endswith(".xml")]
        return [*paths, *named, *filter(None, map(find_mulan_file, paths))]

    def get_value_map(self) -> LabelValueMap:
        from entail_logic.io.datasets.values import LabelValueMap

        values = self.positive, self.negative, self.unknown
        return LabelValueMap.from_options(*values, self.empty_as_zero)

    def get_score_options(self) -> dict[str, Any]:
        return self._get_keywords(*_SCORE_OPTIONS)

    def get_row_filter(self, is_last_file: bool = True) -> RowFilter:
        """Return --where for one file. The last file must have the columns that no other had."""
        from entail_logic.tables.reader import RowFilter

        return RowFilter(
            RowFilter.parse(self.where).conditions, is_last_file, self.filtered_columns
        )

    def _get_keywords(self, *names: str, is_last_file: bool = True) -> dict[str, Any]:
        keywords = {name: getattr(self, name) for name in (*names, *_TABLE_OPTIONS)}
        return keywords | {"where": self.get_row_filter(is_last_file)}


def parse_score_files(values: list[str]) -> dict[str, Path]:
    """Map model names to files. A single model's file needs no name, and gets the name ""."""
    if len(values) == 1 and ("=" not in values[0] or Path(values[0]).exists()):
        return {"": Path(values[0])}
    files = {}
    for value in values:
        name, _, path = value.partition("=")
        if not (name and path) or name in files:
            raise typer.BadParameter(
                f'the scores of each model must be NAME=FILE with a distinct name, got "{value}".'
            )
        files[name] = Path(path)
    return files


def add_reading_options(
    labels: bool = False, probabilities: bool = False
) -> Callable[[Command], Command]:
    """Give a command the options for these kinds of file, in its `reading` parameter.

    A command with a `rules` parameter also gets --hierarchy, which each rule path carries.
    """
    names = [*(_LABEL_OPTIONS if labels else ()), *(_SCORE_OPTIONS if probabilities else ())]
    return lambda command: _add_options(command, [*names, *_TABLE_OPTIONS])


def add_hierarchy_options(command: Command) -> Command:
    """Give a command that reads only rule files --hierarchy and --where."""
    return _add_options(command, ["where"])


def _add_options(command: Command, names: Sequence[str]) -> Command:
    parameters = inspect.signature(command).parameters

    @wraps(command)
    def run_command(hierarchy: list[str] | None = None, **arguments: Any) -> None:
        reading = ReadingOptions(**{name: arguments.pop(name) for name in names})
        reading = replace(reading, has_scores=arguments.get("probabilities") is not None)
        if arguments.get("rules") and (hierarchy or reading.where):
            arguments["rules"] = _attach_options(arguments["rules"], hierarchy or [], reading)
        command(**arguments, **({"reading": reading} if "reading" in parameters else {}))
        columns = [name for name, _ in reading.get_row_filter().conditions] if reading.where else []
        if unused := sorted(set(columns) - reading.filtered_columns):
            raise ParameterError(f"where= names {format_names(unused)}, which no file has.")

    options = inspect.signature(ReadingOptions).parameters
    added = [options[name] for name in names]
    added += [_HIERARCHY_PARAMETER] if "rules" in parameters else []
    return _replace_parameter(run_command, "reading", added)


def _attach_options(paths: Sequence[Path], items: list[str], reading: ReadingOptions) -> list[Any]:
    """Return the paths with the options of --hierarchy and --where."""
    from entail_logic.taxonomy.layout import TaxonomyOptions
    from entail_logic.taxonomy.reader import TaxonomyPath

    keywords: dict[str, Any] = {"where": reading.get_row_filter(is_last_file=False)}
    for key, _, value in (item.partition("=") for item in items):
        is_flag = key in ("no_header", "no_quotes")
        keywords[key] = value.lower() != "false" if is_flag else value
    return [TaxonomyPath(path, TaxonomyOptions.from_keywords(keywords)) for path in paths]


def add_limit_options(command: Command) -> Command:
    """Give a command --seconds and --memory-gb, in its `limits` parameter."""

    @wraps(command)
    def run_command(seconds: float | None, memory_gb: float | None, **arguments: Any) -> None:
        limits = Limits(seconds or Limits.seconds, memory_gb or Limits.memory_gb)
        command(**arguments, limits=limits)

    kind = inspect.Parameter.KEYWORD_ONLY
    annotations = {"seconds": Seconds, "memory_gb": MemoryGb}
    added = [inspect.Parameter(n, kind, default=None, annotation=a) for n, a in annotations.items()]
    return _replace_parameter(run_command, "limits", added)


def _replace_parameter(wrapper: Command, name: str, added: list[inspect.Parameter]) -> Command:
    """Show Typer the `added` parameters in place of the wrapped command's parameter `name`."""
    shown = [each for each in inspect.signature(wrapper).parameters.values() if each.name != name]
    shown += [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in added]
    wrapper.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in shown}
    return wrapper
