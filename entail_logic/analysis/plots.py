"""SVG pictures: the template environment, text layout, and the report's two plots.

The plots use percentages of their width as coordinates, so their text keeps its size.
"""

from dataclasses import dataclass, field
from math import ceil
from unicodedata import east_asian_width

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from entail_logic.analysis.evaluation import (
    CORRECTED,
    METHOD_NAMES,
    MIN_POSITIVE_ROWS,
    PLATT,
    RAW,
    Evaluation,
)
from entail_logic.logic.relations import quote_name
from entail_logic.utils.files import FilePath, write_atomically
from entail_logic.weights.ops import FloatArray

_EXTREME_BAR_COUNT = 7  # bars for the largest gains, and as many for the largest losses
_MAX_NAME_LENGTH = 20
_MIN_PLOT_WIDTH = 315  # pixels on a phone, minus 10% for wide fonts
_BIN_COUNT = 10
_MIN_BIN_SIZE = 10  # the positive rate of fewer cells is mostly noise
_CURVE_CLASSES = {RAW: "raw", PLATT: "calibrated", CORRECTED: "corrected"}


@dataclass(frozen=True)
class Picture:
    """An SVG image, which a notebook displays.

    Attributes
    ----------
    svg : str
        The image's source.
    """

    svg: str = field(repr=False)

    def save(self, path: FilePath) -> None:
        """Write the image to a file.

        Parameters
        ----------
        path : str or path-like
            The `.svg` file to create or replace.

        Raises
        ------
        EntailError
            If the file cannot be written.
        """
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(self.svg, encoding="utf-8")

    def _repr_svg_(self) -> str:
        return self.svg


def to_printable(value: object, max_length: int | None = None) -> str:
    """Escape line breaks and the characters that XML forbids, and truncate to `max_length`."""
    text = str(value)
    if not text.isprintable():
        text = quote_name(text)[1:-1]
    if max_length is None or len(text) <= max_length:
        return text
    # Names in a hierarchy often have a common prefix, so the middle is removed.
    prefix_length = max_length // 2
    suffix_length = max_length - prefix_length - 1
    return f"{text[:prefix_length]}…{text[-suffix_length:]}"


def estimate_text_width(text: str) -> int:
    """Estimate the width in pixels of `text` in 12-pixel Arial."""
    return ceil(sum(map(_estimate_character_width, text)))


def _estimate_character_width(character: str) -> float:
    if character in "fijlrtI.,:;!|'/() -":
        return 3.7
    if character in "mwMW@%":
        return 10.5
    if character == "…" or east_asian_width(character) in ("W", "F"):
        return 12
    return 8.5 if character.isupper() else 6.7


TEMPLATES = Environment(
    loader=PackageLoader("entail_logic.analysis"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters["to_printable"] = to_printable


def plot_gains(evaluation: Evaluation) -> Picture:
    """Plot each label's change in average precision; of many labels, only the extremes."""
    labels = evaluation.per_label.query("not too_few").dropna(subset=["low", "high"])
    plotted = labels.sort_values("change", ascending=False, kind="stable")
    if len(plotted) > 2 * _EXTREME_BAR_COUNT:
        plotted = plotted.iloc[np.r_[:_EXTREME_BAR_COUNT, -_EXTREME_BAR_COUNT:0]]
    axis_min, axis_max = min([0, *plotted["low"]]), max([0.001, *plotted["high"]])
    names = [to_printable(name, _MAX_NAME_LENGTH) for name in plotted.index]
    name_width = max(map(estimate_text_width, names), default=0)
    svg = TEMPLATES.get_template("gain.svg").render(
        bars=[
            (name, row, evaluation.classify_change("map", row)) for name, row in plotted.iterrows()
        ],
        name_percent=round(100 * name_width / _MIN_PLOT_WIDTH),
        max_name_length=_MAX_NAME_LENGTH,
        label_count=len(labels),
        min_positive_rows=MIN_POSITIVE_ROWS,
        to_x=lambda change: round(2 + 96 * (change - axis_min) / (axis_max - axis_min), 2),
    )
    return Picture(svg)


def plot_calibration(evaluation: Evaluation, targets: FloatArray) -> Picture:
    """Plot a reliability diagram of all labels' cells together."""
    is_known = ~np.isnan(targets)
    curves = []
    for method, css_class in _CURVE_CLASSES.items():
        points = _compute_reliability(evaluation.held_out[method][is_known], targets[is_known])
        curves.append((css_class, METHOD_NAMES[method], points))
    return Picture(TEMPLATES.get_template("calibration.svg").render(curves=curves))


def _compute_reliability(
    probabilities: FloatArray, targets: FloatArray
) -> list[tuple[float, float]]:
    """Return the mean probability and the positive rate of each bin that has enough cells."""
    bins = np.minimum((probabilities * _BIN_COUNT).astype(int), _BIN_COUNT - 1)
    sizes = np.bincount(bins)
    is_plotted = sizes >= min(_MIN_BIN_SIZE, int(sizes.max()))
    mean_probabilities = np.bincount(bins, probabilities)[is_plotted] / sizes[is_plotted]
    positive_rates = np.bincount(bins, targets)[is_plotted] / sizes[is_plotted]
    return list(zip(mean_probabilities, positive_rates, strict=True))
