"""From the user's column names and patterns to the ``input`` and ``keep`` of a transform."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Sequence

from ...errors import ConfigError, did_you_mean

Input = str | list[str] | dict[str, str]
Wanted = list[str] | dict[str, str]


def patterns_of(wanted: Wanted) -> tuple[str, ...]:
    return tuple(wanted.values() if isinstance(wanted, dict) else wanted)


def select_input(wanted: Wanted, columns: Sequence[str]) -> Input:
    if not wanted:
        raise ConfigError(f"give --column, the model's input; the columns are {_some(columns)}")
    if isinstance(wanted, list):
        selected = select(wanted, columns, "--column")
        return selected[0] if len(selected) == 1 else selected
    named = {name: select([pattern], columns, "--column") for name, pattern in wanted.items()}
    if several := [name for name, selected in named.items() if len(selected) > 1]:
        raise ConfigError(
            f"--column: the input {several[0]!r} takes one column, not {_some(named[several[0]])}"
        )
    return {name: selected[0] for name, selected in named.items()}


def columns_of(input: Input) -> list[str]:
    return [input] if isinstance(input, str) else list(patterns_of(input))


def select(patterns: Sequence[str], columns: Sequence[str], flag: str) -> list[str]:
    selected = []
    for pattern in patterns:
        if not (found := matching(pattern, columns)):
            hint = did_you_mean(pattern, columns, f"the columns are {_some(columns)}")
            raise ConfigError(f"{flag}: the input has no column {pattern!r}; {hint}")
        selected += found
    return selected


def _some(columns: Sequence[str]) -> str:
    return ", ".join(map(repr, columns[:20])) + (", ..." if len(columns) > 20 else "")


def matching(pattern: str, columns: Sequence[str]) -> list[str]:
    """The columns that a name or a pattern such as ``pixel_*`` stands for. An exact name wins."""
    if pattern in columns:
        return [pattern]
    same = [name for name in columns if name.casefold() == pattern.casefold()]
    same = same or [name for name in columns if re.sub(r"\s", "_", name) == pattern]  # as LightGBM writes it
    return same if len(same) == 1 else [name for name in columns if fnmatch.fnmatchcase(name, pattern)]
