"""What a stream's worker does with the results: the sink's records, the tally, and the check on its model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...core.errors import BadRowsError
from ...core.tally import Tally
from ...reading.base import MEMORY_BUDGET, Column
from ...scoring.results import ScoredSlice
from ...spark.task import Scores, Task
from .breaker import failing_model, fails_nearly_all, is_failing
from .extras import extras_of, with_extras
from .tally import COLUMN, TYPE, tally_column, tally_of

_MOST_HELD_BYTES = 4 * MEMORY_BUDGET


@dataclass(frozen=True)
class MessageTask:
    """Stands where a ``Task`` does. A batch has the task's own ``width`` columns, and then those that ride along."""

    task: Task
    width: int
    results: pa.Schema
    """What Spark gets, before the tally."""
    make_records: Any = None
    """A sink's ``Records.make``."""
    has_kept_columns: bool = False
    """The last column is then their JSON."""
    answers_in_json: bool = False
    max_error_rate: float | None = None
    is_guarded: bool = False
    """The results go to the sink before the driver has judged them."""

    @cached_property
    def schema(self) -> pa.Schema:
        return self.results.append(pa.field(COLUMN, TYPE))

    def score(self, batches: Iterable[Sequence[Column]]) -> Scores:
        slices = map(self._finished, self.task.score(batches))
        return self._guarded(slices) if self.is_guarded else (each for each, _ in slices)

    def _finished(self, scored: ScoredSlice) -> tuple[ScoredSlice, Tally]:
        columns, results = scored.inputs, dict(scored.results)
        if self.make_records:
            results |= self._records(columns, results)
        tally = tally_of(results)
        if tally.failed and self.task.plan.settings.on_error == "fail":  # The sink refused an answer.
            why = tally.example()
            raise BadRowsError(f'a message failed at {why} (on_error="record" keeps going)')
        results[COLUMN] = tally_column(tally)
        results["_kept"] = results.get("kept")
        return ScoredSlice(columns, {name: results[name] for name in self.schema.names}), tally

    def _records(self, columns: list[Column], results: dict[str, pa.Array]) -> dict[str, pa.Array]:
        riding = columns[self.width :]
        extras = extras_of(results, riding.pop() if self.has_kept_columns else None)
        given = {name: results[name] for name in ("reply", "error", "model_version")}
        if extras and self.answers_in_json:
            given["reply"] = with_extras(given["reply"], extras)
            # A dead letter's value is the message itself.
            failed, kept = given["error"].is_valid(), extras.get("keep")
            extras = (
                {"keep": pc.if_else(failed, kept, None)}
                if kept is not None and pc.any(failed).as_py()
                else {}
            )
        return self.make_records(columns[0], riding, given | extras)

    def _guarded(self, slices: Iterator[tuple[ScoredSlice, Tally]]) -> Scores:
        """A dead letter cannot be taken back. So while the model fails nearly everything, none leaves the task."""
        held: list[ScoredSlice] = []
        total, nbytes = Tally(), 0
        for each, tally in slices:
            held.append(each)
            total, nbytes = total + tally, nbytes + sum(array.nbytes for array in each.results.values())
            if not fails_nearly_all(total, self.max_error_rate):
                yield from held
                held, nbytes = [], 0
            elif nbytes > _MOST_HELD_BYTES and is_failing(total, self.max_error_rate):
                break
        if is_failing(total, self.max_error_rate):
            raise failing_model(total, self.task.plan.version)
        yield from held
