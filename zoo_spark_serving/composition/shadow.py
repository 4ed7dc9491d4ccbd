"""``zs.Shadow``: a second model scores the same rows, and its answers go only into the column ``shadow``.

Nothing that the shadow model raises may reach the main answer, so this file turns every error into a message.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..core.columns.writing import as_declared, to_arrow
from ..core.errors import ConfigError, describe
from ..core.tracebacks import warn
from ..models.base import REASONS, SHADOW, Answer, Package, Placement, Step
from ..models.blame import isolate, without_waiting
from ..models.calling import take_outputs
from ..models.loaded import Batch, LoadedModel
from .answers import owned
from .base import Composed
from .member import Member, Sealed, label, open_member
from .running import LoadedMember
from .signature import shared_info, with_routing


class Shadow(Composed):
    """A model that gives the answers of ``main``, and records a second model's in the column ``shadow``.

    Args:
        main: The model that answers.
        shadow: The model on trial. Its results and errors stay in its ``struct<prediction, error>``.
        share_gpu: By default the shadow runs on the CPU, since one fault on a GPU can break every model
            there.
        trust: Let the members' files run code.

    The shadow gets the main model's input columns and the outer Scorer's ``postprocess``, and must give the main
    model's type. Its failures count toward no limit. It shares the main model's process, so it adds to the latency,
    and a crash in it costs the row both answers.
    """

    def __init__(self, main: Any, shadow: Any, *, share_gpu: bool = False, trust: bool = False) -> None:
        if not isinstance(share_gpu, bool):
            raise ConfigError(f"Shadow: share_gpu must be True or False, got {share_gpu!r}")
        main, shadow = open_member("main", main, trust), open_member("shadow", shadow, trust)
        refuse_two_shadows([main, shadow], own=True)
        if REASONS in shadow.info.extras:
            raise ConfigError(
                "Shadow: only the main model's reasons are kept; leave explain= out of the shadow"
            )
        self._main, self._shadow, self._share_gpu = main, Sealed(shadow), share_gpu
        _warn_of_columns_it_will_lack(main, shadow)
        # Rows are read as if the shadow were not there, apart from any key column that it needs.
        info = with_routing(shared_info([main]), [main, shadow])
        super().__init__(dataclasses.replace(info, extras=(*main.info.extras, SHADOW)), [main])
        if shadow.package.traits.costly and not self._traits.costly:
            raise ConfigError(
                "Shadow: the shadow is costly, so declare the main model costly too, with its output_type"
            )

    def settings(self) -> dict[str, Any]:
        return {"share_gpu": self._share_gpu}

    @classmethod
    def from_saved(cls, members: Any, **settings: Any) -> Shadow:
        return cls(members["main"], members["shadow"], **settings)

    def load(self, placement: Placement) -> LoadedModel:
        main, closers = LoadedMember(self._main, placement), contextlib.ExitStack()
        closers.callback(main.close)

        @functools.cache
        def load_shadow() -> LoadedMember | str:
            """Returns the reason if it fails. Trying again for every batch would hold up the main answer."""
            try:
                where = placement if self._share_gpu else Placement("cpu", placement.threads)
                return closers.enter_context(contextlib.closing(LoadedMember(self._shadow.open(), where)))
            except Exception as error:
                return f"the shadow could not be loaded: {describe(error)}"

        return self._loaded((main, load_shadow), closers.close)

    def score_classes(self) -> list[Any]:
        """The main model's classes, since a shadow must not change its answers."""
        classes, others = self._main.score_classes(), self._shadow.open().score_classes()
        if classes and others and classes != others:
            raise ConfigError(
                f"Shadow: one step cannot name the classes {classes[:10]} and the shadow's {others[:10]}; give "
                "each member a postprocess of its own"
            )
        return classes

    def _held(self) -> dict[str, Member | Sealed]:
        return {"main": self._main, "shadow": self._shadow}

    def _change_members(self, change: Callable[[Member], Member]) -> None:
        self._main = change(self._main)  # The shadow is left alone, since an error here would fail the job.

    def _as_package(self) -> Package:
        return dataclasses.replace(super()._as_package(), version=self._main.package.version)

    def _predict(self, members: Any, batch: Batch) -> Answer:
        main, load_shadow = members
        answer = main.answer(batch)
        if batch.is_dry_run:
            return answer
        with without_waiting():  # An outage of the shadow's service must not hold up the main answer.
            if isinstance(shadow := load_shadow(), str):
                spans = [_Span(len(batch), error=shadow)]
            else:
                tried = _attempt(lambda at: shadow.answer(batch[at]), len(batch))
                spans = [each for span in tried for each in _cut_at_errors(span)]
        extra = ShadowAnswers(spans, np.arange(len(batch)))
        return dataclasses.replace(answer, extras={**answer.extras, SHADOW.name: extra})


def _warn_of_columns_it_will_lack(main: Member, shadow: Member) -> None:
    if not (main.table and shadow.table) or main.table.is_open or shadow.table.by_position:
        return
    given = {name.lower() for name in main.table.names}
    if lacking := [
        each.name for each in shadow.table.columns if not (each.optional or each.name.lower() in given)
    ]:
        warn(
            f"Shadow: a shadow gets only the main model's columns, so without {lacking} it will fail on every row. "
            "Use zs.compare, or score the rows a second time with output="
        )


def refuse_two_shadows(members: Iterable[Member], own: bool = False) -> None:
    shadowed = [label(member.name) for member in members if SHADOW in member.info.extras]
    if len(shadowed) + own > 1:
        raise ConfigError(f"a row can have one shadow, but there is another in {shadowed[-1]}")


class _Span(NamedTuple):
    """Some consecutive instances, with either the shadow's outputs for them or an error message."""

    size: int
    outputs: Any = None
    error: str | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class ShadowAnswers:
    """The shadow's raw outputs for a batch. They become a column only after the outer Scorer's ``postprocess``.

    The outputs of different calls are never joined, since their shapes may differ and joining them would then raise.
    """

    spans: list[_Span]
    places: np.ndarray
    """Each instance's position when the spans are laid end to end, or -1 if the instance met no shadow."""

    @classmethod
    def join(cls, parts: Iterable[tuple[ShadowAnswers | None, int]]) -> ShadowAnswers:
        """Each part has the answers from one branch of a router, or None, and the number of its instances."""
        spans, places, start = [], [], 0
        for part, count in parts:
            part = part or cls([], np.full(count, -1))
            spans += part.spans
            places.append(np.where(part.places < 0, -1, part.places + start))
            start += sum(span.size for span in part.spans)
        return cls(spans, np.concatenate(places))

    def take(self, positions: np.ndarray) -> ShadowAnswers:
        return ShadowAnswers(self.spans, self.places[positions])

    def after(self, postprocess: Step) -> ShadowAnswers:
        spans = self._map(
            lambda outputs, size: owned(postprocess(outputs), size, "what postprocess returned")
        )
        return ShadowAnswers(spans, self.places)

    def to_arrow(self, prediction: pa.DataType) -> pa.Array:
        """The shadow is meant to replace the main model, so an output of another type is an error."""
        structs = []
        for size, outputs, error in self._map(lambda raw, size: as_declared(to_arrow(raw, size), prediction)):
            predictions = outputs if error is None else pa.nulls(size, prediction)
            errors = pa.repeat(pa.scalar(error, pa.string()), size)
            structs.append(pa.StructArray.from_arrays([predictions, errors], ["prediction", "error"]))
        return pa.concat_arrays(structs).take(pa.array(self.places, mask=self.places < 0))

    def _map(self, step: Callable[[Any, int], Any]) -> list[_Span]:
        """Calls ``step(outputs, size)`` for each span that has outputs."""

        def mapped(span: _Span) -> list[_Span]:
            return _attempt(lambda at: step(take_outputs(span.outputs, at), len(at)), span.size)

        return [each for span in self.spans for each in (mapped(span) if span.error is None else [span])]


def _cut_at_errors(span: _Span) -> Iterator[_Span]:
    """Turns a span that holds an ``Answer`` into spans that hold its outputs or its errors."""
    if span.error is not None or span.outputs.errors is None:
        yield span if span.error is not None else _Span(span.size, span.outputs.outputs)
        return
    for error, run in itertools.groupby(range(span.size), dict(span.outputs.failures()).get):
        at = np.array(list(run))
        yield _Span(len(at), take_outputs(span.outputs.outputs, at) if error is None else None, error)


def _attempt(call: Callable[[np.ndarray], Any], count: int) -> list[_Span]:
    """Records what ``call(positions)`` returns or raises for ``count`` instances.

    ``isolate`` reports successes and failures in the order of the instances, so the spans line up with the batch.
    """
    spans: list[_Span] = []
    positions = np.arange(count)

    def failed(position: int, error: Exception) -> None:
        spans.append(_Span(1, error=describe(error)))

    try:
        for span, outputs in isolate(lambda span: call(positions[span]), count, failed):
            spans.append(_Span(span.stop - span.start, outputs))
    except Exception as error:  # From any other model, this error would fail the job.
        spans.append(_Span(count - sum(span.size for span in spans), error=describe(error)))
    return spans
