"""Reading a column of payloads: many rows at once where they share a layout, else one by one."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from ..codecs.base import Codec, DecodeOptions, Layout, Request, gives_order
from ..codecs.templates import ByteRows, Template, learn_template
from ..core.errors import DecodeError, InputError, describe
from ..core.names import Order
from ..core.tensors import as_batch_of_one
from .blocks import Block, regroup
from .columns import Column
from .conform import Fitter, needs_many
from .values import is_payload, read_value

_MAX_TEMPLATES = 4
_MAX_TRIES = 4  # per slice, so that a column with no common layout pays little for the attempt
_WORTH_A_TEMPLATE = 8
_PLAIN_GROUP = 1024


@dataclass(frozen=True)
class Origin:
    """How a row's request came, which is how to answer it."""

    codec: Codec | None
    context: Any
    columns: Order = ()


@dataclass
class PayloadReader:
    """Keeps the layouts that it has learnt from one slice to the next."""

    codec: Codec | None
    options: DecodeOptions
    fast: bool = True
    _templates: list[tuple[Template, Origin]] = field(default_factory=list)

    def read(
        self, column: Column, fitter: Fitter, origins: dict[int, Origin] | None = None
    ) -> Iterator[Block]:
        """``origins``, if given, is filled in for every row that could be read."""
        for (layout, columns, is_ordered), block in regroup(
            self._raw_blocks(column, fitter, origins), _PLAIN_GROUP
        ):
            if (fitted := fitter.fit(block, layout, False, columns, is_ordered)) is not None:
                yield fitted

    def _raw_blocks(
        self, column: Column, fitter: Fitter, origins: dict[int, Origin] | None
    ) -> Iterator[tuple[tuple[Layout, Order, bool], Block]]:
        left, as_bytes = np.ones(len(column), bool), functools.cache(lambda: ByteRows.of(column))
        for template, origin in self._templates:
            yield from _matching(template, origin, as_bytes(), left, origins)
        tries = _MAX_TRIES if self.fast else 0
        for row, value in _left_over(column, left):
            read = self._read_one(row, value, fitter)
            if read is None:
                continue
            origin, request = read
            if origins is not None:
                origins[row] = origin
            for slot, instance in enumerate(request.instances):
                tensors = as_batch_of_one(instance)
                yield (
                    (request.layout, request.columns, gives_order(origin.codec)),
                    Block(np.array([row]), np.array([slot]), tensors),
                )
            if tries and is_payload(value) and left.sum() >= _WORTH_A_TEMPLATE:
                tries -= 1
                if (learnt := self._learn(value, origin, request)) is not None:
                    yield from _matching(learnt, origin, as_bytes(), left, origins)

    def _read_one(self, row: int, value: Any, fitter: Fitter) -> tuple[Origin, Request] | None:
        try:
            codec, request = fitter.failures.attempt(
                "decode", lambda: read_value(value, self.codec, self.options)
            )
            if not fitter.many and len(request.instances) != 1:
                raise InputError(needs_many(len(request.instances) + request.left_out))
        except (DecodeError, InputError) as error:
            fitter.failures.add(
                [row], "decode" if isinstance(error, DecodeError) else "input", describe(error)
            )
            return None
        return Origin(codec, request.context, request.columns), request

    def _learn(self, payload: bytes | str, origin: Origin, request: Request) -> Template | None:
        assert origin.codec is not None
        template = learn_template(payload, origin.codec, request, self.options)
        if template is not None:
            # The commonest layouts go first, so that few rows are offered to the others.
            known = sorted(self._templates, key=lambda entry: -entry[0].matched)
            self._templates = [*known[: _MAX_TEMPLATES - 1], (template, origin)]
        return template


def _left_over(column: Column, left: np.ndarray) -> Iterator[tuple[int, Any]]:
    """Takes the rows out of ``left`` one by one, passing over those that a template takes meanwhile."""
    values = column if isinstance(column, list) else column.cast(pa.large_binary())
    for row in np.flatnonzero(left).tolist():
        if left[row]:
            left[row] = False
            yield row, values[row] if isinstance(values, list) else values[row].as_py()


def _matching(
    template: Template, origin: Origin, offered: ByteRows, left: np.ndarray, origins: dict[int, Origin] | None
) -> Iterator[tuple[tuple[Layout, Order, bool], Block]]:
    rows = np.flatnonzero(left)
    for positions, tensors in template.match(offered[rows]):
        matched = rows[positions]
        left[matched] = False
        if origins is not None:
            origins.update(dict.fromkeys(matched.tolist(), origin))
        yield (template.layout, origin.columns, gives_order(origin.codec)), Block.of_rows(matched, tensors)
