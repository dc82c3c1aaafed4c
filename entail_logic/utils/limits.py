"""Resource limits: those that the user sets on compilation, and a container's memory quota."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from entail_logic.utils.errors import LimitError, ParameterError

_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


class SizeLimitError(LimitError):
    """The circuit would be too large. Unlike a timeout, this does not depend on the machine."""


@dataclass(frozen=True)
class Limits:
    """Bounds on each compilation. Exceeding one raises a `LimitError` that names the labels.

    Parameters
    ----------
    seconds : float, default=600
        Timeout, in seconds of wall-clock time.
    memory_gb : float, default=4
        Maximum resident memory of the compiler's process, in GiB. A container's memory quota
        applies instead if it is lower.
    max_size : int or None, default=None
        Maximum number of elements of the SDD. With None, it follows from `memory_gb`.

    Raises
    ------
    ParameterError
        If `seconds` or `memory_gb` is not above 0.

    Examples
    --------
    >>> import entail_logic as el
    >>> el.Limits(seconds=60)
    Limits(seconds=60, memory_gb=4, max_size=None)
    """

    seconds: float = 600
    memory_gb: float = 4
    max_size: int | None = None

    def __post_init__(self) -> None:
        for name, value in (("seconds", self.seconds), ("memory_gb", self.memory_gb)):
            if not value > 0:  # also true for NaN
                raise ParameterError(f"{name}= must be above 0, got {value}.")


def read_memory_quota() -> float:
    """Return the lowest memory limit of this process's Linux control groups, in bytes, or inf."""
    try:
        memberships = _CGROUP_MEMBERSHIP.read_text().splitlines()
    except OSError:
        return math.inf
    quota = math.inf
    for membership in memberships:
        _, controllers, group_name = membership.split(":", 2)
        if not controllers:  # cgroup v2
            root, file_name = _CGROUP_ROOT, "memory.max"
        elif "memory" in controllers.split(","):  # cgroup v1
            root, file_name = _CGROUP_ROOT / "memory", "memory.limit_in_bytes"
        else:
            continue
        group = Path(group_name.lstrip("/"))
        for ancestor in (group, *group.parents):
            with suppress(OSError, ValueError):  # the file is not visible, or holds "max"
                quota = min(quota, int((root / ancestor / file_name).read_text()))
    return quota
