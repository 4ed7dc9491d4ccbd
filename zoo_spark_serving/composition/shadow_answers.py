"""A shadow model's answers, on their way to the ``shadow`` column. No failure here reaches the main answer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ..core.columns.declared import as_declared
from ..core.columns.reading import group_equal
from ..core.columns.writing import to_arrow
from ..core.errors import describe
from ..models.base import Step
from ..models.blame import isolate
from ..models.outputs import owned, take


@dataclass(frozen=True, eq=False)
class _Outputs:
    """What one call of the shadow gave."""

    value: Any


@dataclass(frozen=True, eq=False)
class ShadowAnswers:
    """An entry per instance, so that routers can cut and join these like any batch."""

    sources: np.ndarray
    """The ``_Outputs`` that holds the instance's answer, or an error message, or None if it has no shadow."""
    places: np.ndarray
    """Its position in those outputs."""

    @classmethod
    def absent(cls, count: int) -> ShadowAnswers:
        return cls(np.full(count, None, object), np.zeros(count, np.int64))

    @classmethod
    def join(cls, parts: Sequence[ShadowAnswers]) -> ShadowAnswers:
        return cls(np.concatenate([p.sources for p in parts]), np.concatenate([p.places for p in parts]))

    @classmethod
    def attempt(cls, call: Callable[[np.ndarray], Any], count: int) -> ShadowAnswers:
        """What ``call(positions)`` gives or raises for each of ``count`` instances."""
        answers, positions = cls.absent(count), np.arange(count)

        def failed(position: int, error: Exception) -> None:
            answers.sources[position] = describe(error)

        try:
            for span, outputs in isolate(lambda span: call(positions[span]), count, failed):
                answers.sources[span], answers.places[span] = _Outputs(outputs), positions[span] - span.start
        except Exception as error:  # what would have failed the job
            answers.sources[[source is None for source in answers.sources]] = describe(error)
        return answers

    def take(self, positions: np.ndarray) -> ShadowAnswers:
        return ShadowAnswers(self.sources[positions], self.places[positions])

    def after(self, postprocess: Step) -> ShadowAnswers:
        return self._through(
            lambda outputs, count: owned(postprocess(outputs), count, "what postprocess returned")
        )

    def to_arrow(self, prediction: pa.DataType) -> pa.Array:
        """A shadow stands in for the main model, so it must give the same type."""
        typed = self._through(lambda outputs, count: as_declared(to_arrow(outputs, count), prediction))
        order, structs, fields = [], [], [pa.field("prediction", prediction), pa.field("error", pa.string())]
        for positions, source in typed._by_source():
            count, answered = len(positions), isinstance(source, _Outputs)
            values = source.value.take(typed.places[positions]) if answered else pa.nulls(count, prediction)
            errors = pa.repeat(pa.scalar(None if answered else source, pa.string()), count)
            absent = pa.repeat(source is None, count)
            structs.append(pa.StructArray.from_arrays([values, errors], fields=fields, mask=absent))
            order.append(positions)
        return pa.concat_arrays(structs).take(np.argsort(np.concatenate(order)))

    def _through(self, step: Callable[[Any, int], Any]) -> ShadowAnswers:
        """After ``step(outputs, count)``."""
        result = ShadowAnswers(self.sources.copy(), self.places.copy())
        for positions, source in self._by_source():
            if isinstance(source, _Outputs):

                def call(
                    some: np.ndarray, outputs: Any = source.value, at: Any = self.places[positions]
                ) -> Any:
                    return step(take(outputs, at[some]), len(some))

                done = self.attempt(call, len(positions))
                result.sources[positions], result.places[positions] = done.sources, done.places
        return result

    def _by_source(self) -> Iterator[tuple[np.ndarray, Any]]:
        identities = np.fromiter(map(id, self.sources), np.int64, len(self.sources))
        for positions in group_equal(identities[:, np.newaxis]):
            yield positions, self.sources[positions[0]]
