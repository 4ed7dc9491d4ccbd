"""The order of the columns that a pattern matches, which is the order of the model's vector."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Sequence

from ...core.errors import ConfigError

log = logging.getLogger(__name__)

ColumnOrder = tuple[str, ...]
_NUMBER = re.compile(r"\d+")


def fullest(orders: Iterable[ColumnOrder]) -> list[ColumnOrder]:
    """The longest orders. Two are enough to show that they differ."""
    distinct = list(dict.fromkeys(orders))
    longest = max(map(len, distinct), default=0)
    return [order for order in distinct if len(order) == longest][:2]


def settled(pattern: str, names: Sequence[str], orders: Iterable[ColumnOrder]) -> list[str]:
    """``names`` as every header or record that has them all lists them, or else by their numbers."""
    whole, numbered = {order for order in orders if set(order) == set(names)}, _by_number(names)
    if len(whole) == 1:
        order = list(whole.pop())
        if numbered and order != numbered:
            log.warning("--column %r follows the file's order, not the numbers': %s", pattern, _some(order))
        return order
    why = f"the input has no one order for the columns that {pattern!r} matches"
    if not numbered:
        raise ConfigError(f"--column: {why}; list them in the model's order: {_some(names)}")
    log.warning("%s, so they go by number: %s", why, _some(numbered))
    return numbered


def _by_number(names: Sequence[str]) -> list[str] | None:
    """For names that differ only in their numbers."""
    numbers = {tuple(map(int, _NUMBER.findall(name))): name for name in names}
    if len(numbers) < len(names) or len({_NUMBER.sub("0", name) for name in names}) > 1:
        return None
    return [numbers[key] for key in sorted(numbers)]


def _some(names: Sequence[str]) -> str:
    return ",".join(names[:20]) + (",..." if len(names) > 20 else "")
