"""The validated options of `mine`."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike, NDArray

from entail_logic.mining.pairs import EXCLUSIVE, KINDS
from entail_logic.utils.errors import ParameterError, format_names
from entail_logic.utils.limits import Limits

METHODS = ("calibrated", "paper")
MAX_CIRCUIT_SIZE = 500_000  # larger rule sets get no circuit; their scores are projected
_DEFAULT_MIN_SUPPORT = 2
_KIND_ALIASES = {"entailment": "implies", "implication": "implies", "exclusion": "exclusive"}


@dataclass
class MiningOptions:
    """The options of `mine`. None selects the default."""

    method: str = "calibrated"
    kinds: str | Iterable[str] | None = None
    min_support: int | None = None
    min_exclusion_support: int | None = None
    limits: Limits | None = None

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ParameterError(
                f'There is no method "{self.method}". '
                f"Set method= to one of {format_names(METHODS)}."
            )
        self.selected_kinds = _parse_kinds(self.kinds)
        for name in ("min_support", "min_exclusion_support"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and int(value) >= 1):
                raise ParameterError(f"{name}= must be a number of rows, 1 or more, got {value!r}.")
        self.effective_min_support = int(self.min_support or _DEFAULT_MIN_SUPPORT)

    def get_min_support(self, kinds: ArrayLike) -> NDArray[np.int64]:
        """Return the number of rows that must test a rule of each kind, an index into `KINDS`."""
        exclusion_support = self.min_exclusion_support or self.effective_min_support
        return np.where(np.equal(kinds, EXCLUSIVE), exclusion_support, self.effective_min_support)


def _parse_kinds(kinds: str | Iterable[str] | None) -> frozenset[str]:
    """Return the members of `KINDS` that `kinds` names, in the rule file's or the paper's terms."""
    if kinds is None:
        return frozenset(KINDS)
    names = [kinds] if isinstance(kinds, str) else kinds
    selected = frozenset(_KIND_ALIASES.get(str(name).removesuffix("s"), name) for name in names)
    if unknown := sorted(selected.difference(KINDS), key=str):
        raise ParameterError(
            f"Cannot mine the kind {format_names(unknown)}. "
            f"Set kinds= to any of {format_names(KINDS)}."
        )
    return selected
