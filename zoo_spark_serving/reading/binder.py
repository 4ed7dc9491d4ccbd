"""Which input or position a row's named value feeds. Names that the model lacks are never bound by a guess."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass

from ..core.errors import InputError
from ..core.names import (
    Order,
    agree_in_order,
    match_names,
    overlap,
    same_names,
    settled_positions,
    tensor_positions,
)


@dataclass(frozen=True)
class Binder:
    """``orders`` are the lists of names that the driver settled.

    Other names bind by their order only where that ``is_given``: by the user's list, or by a protocol such as Zoo's.
    """

    orders: tuple[Order, ...] = ()

    def inputs(self, given: Sequence[str], expected: Sequence[str], is_given: bool = False) -> list[str]:
        """The input that each name feeds."""
        fed = match_names(given, expected, orders=self.orders)
        if len(same_names(given, expected)) < len(given) and tensor_positions(given, self.orders) is None:
            self._admit(given, expected, is_given)
        return fed

    def positions(self, columns: Sequence[str], is_given: bool = False) -> list[int]:
        """Where each named column belongs in the model's vector."""
        positions = settled_positions(columns, self.orders)
        if positions is None:
            self._admit(
                columns, next((each for each in self.orders if len(each) == len(columns)), ()), is_given
            )
        return positions or list(range(len(columns)))

    def _admit(self, given: Sequence[str], expected: Sequence[str], is_given: bool) -> None:
        for order in self.orders:
            if overlap(order, given) and not (is_given and agree_in_order(given, order)):
                raise InputError(f"expected the names {show_names(order)}, got {show_names(given)}")
        if not is_given:
            known = (
                f"expected the names {show_names(expected)}, got"
                if expected
                else "the model has no order for"
            )
            raise InputError(
                f"{known} {show_names(given)}. To say which is which, give the Scorer an example= that has these "
                "names in the model's order, or pass a list of columns in that order"
            )


def show_names(names: Sequence[str]) -> str:
    shown = ", ".join(reprlib.repr(name) for name in names[:20])
    return f"[{shown}{', ...' * (len(names) > 20)}]"
