"""Rewrite the Python parameter names in a library message as a command's flags.

The library writes `name=` or `name=value`, where the value is a Python literal. Quoted text,
code in backticks, function calls and file paths are left unchanged.
"""

import ast
import re
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

# Library parameters whose command-line option has another name.
_OPTION_NAMES = {
    "P": "probabilities",
    "X": "data",
    "Y": "data",
    "dataset": "data",
    "n_jobs": "threads",
    "random_state": "seed",
    "trusted": "trust",
}
# The keywords of `load_hierarchy` that no option shares. They are values of --hierarchy.
_HIERARCHY_KEYS = frozenset({"children", "first", "id", "levels", "name", "parent", "path"})

_STRING = r"""(?:"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')"""
_COLLECTION = rf"""[\[({{](?:{_STRING}|\[(?:{_STRING}|[^\]\n])*+\]|[^\])}}\n])*+[\])}}]"""
_SCALAR = r"(?:True|False|None|[A-Z]+|-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)(?![\w/\\]|\.\w)"
_KEYWORD = re.compile(
    rf"""(?<![^\s(])(?P<name>[A-Za-z_]\w*)=
    (?:(?P<value>{_STRING}|{_COLLECTION}|{_SCALAR}|\.\.\.)|(?=[.,;:)]*(?:\s|$)))""",
    re.VERBOSE,
)
_TOKEN = re.compile(
    rf"""(?<!\w)"[^\n]*?"(?!\w) | (?<!\w)'[^\n]*?'(?!\w) | `[^`\n]*`
    | --[a-z-]+[ ]\w+=\S*
    | (?P<function>\w+)\((?P<arguments>(?:{_STRING}|[^()\n])*+)\)
    | {_KEYWORD.pattern}""",
    re.VERBOSE,
)


def collect_flags(parameters: Iterable[Any]) -> dict[str, str]:
    """Map the names of a Typer command's parameters to their long flags or argument names."""
    flags = {}
    for parameter in parameters:
        long_flags = [flag for flag in parameter.opts if flag.startswith("--")]
        flags[parameter.name] = long_flags[0] if long_flags else parameter.name.upper()
    return flags


def render_flags(message: str, flags: Mapping[str, str]) -> str:
    """Replace each `name=` or `name=value` in `message` with its entry in `flags`.

    A parameter that the command has no flag for keeps its Python form.

    >>> flags = {"id_column": "--id", "no_mine": "--no-mine"}
    >>> render_flags('Pass id_column="file name" or mine=False, not "id_column=".', flags)
    'Pass --id \\'file name\\' or --no-mine, not "id_column=".'
    """

    def render_token(token: re.Match[str]) -> str:
        if token["function"] == "load_hierarchy" and "hierarchy" in flags:
            keywords = _KEYWORD.finditer(token["arguments"])
            options = [_format_hierarchy_option(item["name"], item["value"]) for item in keywords]
            return " ".join(options) or token[0]
        if token["name"] is None:
            return token[0]
        return _format_option(token["name"], token["value"], flags) or token[0]

    return _TOKEN.sub(render_token, message)


def _format_option(name: str, source: str | None, flags: Mapping[str, str]) -> str | None:
    """Return the option for `name`, whose value has the source text `source`, or None."""
    flag = flags.get(name) or flags.get(_OPTION_NAMES.get(name, ""))
    if flag is None:
        if f"no_{name}" in flags and source in (None, "False"):
            return flags[f"no_{name}"]
        if name == "limits" and "seconds" in flags:
            return "--seconds or --memory-gb"
        if name in _HIERARCHY_KEYS and "hierarchy" in flags:
            return _format_hierarchy_option(name, source)
        return None
    if source in (None, "True"):
        return flag
    if source in ("False", "None"):
        return f"no {flag}"
    value = _parse_value(source)
    if isinstance(value, dict):
        pairs = (f"{key}={_format_value(item)}" for key, item in value.items())
        return " ".join(f"{flag} {shlex.quote(pair)}" for pair in pairs)
    return f"{flag} {shlex.quote(_format_value(value))}"


def _format_hierarchy_option(name: str, source: str | None) -> str:
    value = "" if source is None else _format_value(_parse_value(source))
    return f"--hierarchy {shlex.quote(f'{name}={value}')}"


def _parse_value(source: str) -> object:
    """Evaluate a Python literal. A placeholder, such as FILE, stays text."""
    with suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(source)
    return source


def _format_value(value: object) -> str:
    if isinstance(value, list | tuple | set):
        return ",".join(map(_format_value, value))
    return "..." if value is Ellipsis else str(value)
