"""The driver's record of the names that rows use, so that each set of them keeps one order."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable, Sequence

import pyarrow as pa

from ..core.names import Order, are_numbered, name_set, overlap, same_names, settled_positions
from ..reading.binder import show_names
from ..reading.columns import InputColumns

_MOST_PER_JOB = 8
_MOST_KEPT = 64

_log = logging.getLogger("zoo_spark_serving")


class Naming:
    def __init__(self, declared: Iterable[Order], logged: set[str] | None = None) -> None:
        self.fitted: Order = ()
        """The columns that the model was fitted on."""
        self.declared = tuple(order for order in declared if order)
        """From the model's folder or ``example``."""
        self.learnt: tuple[Order, ...] = ()
        """From the rows of jobs so far."""
        self._logged = set() if logged is None else logged

    @property
    def orders(self) -> tuple[Order, ...]:
        return self._given + self.learnt

    @property
    def _given(self) -> tuple[Order, ...]:
        return (self.fitted, *self.declared) if self.fitted else self.declared

    def learn(self, shown: Iterable[Order]) -> None:
        """Settle each new set of names in its commonest order.

        A set that shares only some names with a declared or a commoner one is a mistake, and stays unknown.
        """
        counts = Counter(shown)
        by_set: dict[frozenset[str], list[Order]] = {}
        for order, _ in counts.most_common():
            by_set.setdefault(name_set(order), []).append(order)
        ranked = sorted(by_set.values(), key=lambda orders: -sum(counts[order] for order in orders))
        taken = list(self._given)
        for order, *_ in ranked[:_MOST_PER_JOB]:
            if any(overlap(other, order) for other in taken):
                continue
            taken.append(order)
            if settled_positions(order, self.orders) is None:
                self.learnt = (*self.learnt[1 - _MOST_KEPT :], order)

    def learn_of_vectors(self, shown: Sequence[Order]) -> None:
        """A vector's order stands where the model has no names for as many values, and its rows agree on one."""
        spellings = {tuple(name.casefold() for name in order) for order in shown}
        orders = Counter(map(name_set, spellings))
        known = set(map(len, self._given))
        self.learn(order for order in shown if len(order) not in known and orders[name_set(order)] == 1)

    def for_job(self, source: InputColumns, types: Sequence[pa.DataType], has_names: bool) -> Naming:
        """Adds the names of the job's columns. The order of a list of columns holds for that job alone.

        ``has_names``: the model takes several inputs, and knows what they are called.
        """
        naming = Naming(self._given, self._logged) if source.is_list else self
        names = source.names(types)
        if len(names) > 1 and (source.kind == "features" or not are_numbered(names)):
            if source.is_list or not (has_names or source.kind == "features"):
                naming.learn([names])
            elif not has_names:
                naming.learn_of_vectors([names])
        return naming

    def declare_learnt(self) -> None:
        self.declared, self.learnt = self.declared + self.learnt, ()

    def foreign(self, inputs: Sequence[str]) -> tuple[Order, ...]:
        """The orders that hold names other than the ``inputs``, and so are needed to bind rows."""
        in_force = {name_set(order): order for order in reversed(self.orders)}.values()
        return tuple(order for order in reversed(in_force) if len(same_names(order, inputs)) < len(order))

    def describe(self, inputs: Sequence[str]) -> list[str]:
        """How the foreign names meet the model's ``inputs``."""
        return [
            "by order: "
            + ", ".join(f"{name!r:.40} -> {fed}" for name, fed in zip(order, inputs, strict=True))
            if len(inputs) > 1
            else f"columns in the order {show_names(order)}"
            for order in self.foreign(inputs)
            if len(inputs) in (1, len(order))
        ]

    def log_once(self, inputs: Sequence[str]) -> None:
        for line in self.describe(inputs):
            if line not in self._logged and len(self._logged) < _MOST_PER_JOB:
                self._logged.add(line)
                _log.info("binding %s", line)
