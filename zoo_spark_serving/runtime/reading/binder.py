"""Which input or position a row's named value feeds. The same names never bind in two ways."""

from __future__ import annotations

import logging
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...errors import InputError
from ...names import (
    Order,
    agree_in_order,
    match_names,
    name_set,
    overlap,
    same_names,
    settled_positions,
    tensor_positions,
)

_MOST_SETS = 1024  # Some clients name their tensors afresh in every request.

_log = logging.getLogger("zoo_spark_serving")


@dataclass
class Binder:
    """``orders`` are the lists of names that the driver settled. Other names bind in the order they first come in."""

    orders: tuple[Order, ...] = ()
    quiet: bool = False
    _met: dict[frozenset[str], Order] = field(default_factory=dict)

    def inputs(self, given: Sequence[str], expected: Sequence[str], are_columns: bool = False) -> list[str]:
        """The input that each name feeds. ``are_columns``: the job chose these names, and no row did."""
        fed = match_names(given, expected, orders=self.orders)
        if len(same_names(given, expected)) < len(given) and tensor_positions(given, self.orders) is None:
            self._admit(given, lenient=are_columns)
        return fed

    def positions(self, columns: Sequence[str]) -> list[int]:
        """Where each named column belongs in the model's vector."""
        positions = settled_positions(columns, self.orders)
        if positions is None:
            self._admit(columns, lenient=True)
        return positions or list(range(len(columns)))

    def _admit(self, given: Sequence[str], lenient: bool) -> None:
        """Raises where the order of these unknown names cannot be trusted."""
        for order in self.orders:
            if overlap(order, given) and not (lenient and agree_in_order(given, order)):
                raise InputError(f"expected the names {show_names(order)}, got {show_names(given)}")
        first = self._met.get(name_set(given))
        if first is None and len(self._met) < _MOST_SETS:
            if not (self._met or self.quiet):
                _log.warning("the model lacks the names %s, so they bind by order", show_names(given))
            self._met[name_set(given)] = tuple(given)
        elif first is not None and not agree_in_order(given, first):
            raise InputError(
                f"expected the names in the order {show_names(first)}, as an earlier row had them, got "
                f"{show_names(given)}. The model lacks these names; give the Scorer an example= that has "
                "them, and they may come in any order"
            )


def show_names(names: Sequence[str]) -> str:
    shown = ", ".join(reprlib.repr(name) for name in names[:20])
    return f"[{shown}{', ...' * (len(names) > 20)}]"
