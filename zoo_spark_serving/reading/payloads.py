"""Extracting tensors from a column of payloads (text or bytes in a wire format), or of plain Python objects.

``read_value`` reads one row. A ``PayloadReader`` reads a column. From a row that it has decoded it learns a template,
which then decodes all rows of the same layout at once (see ``codecs/templates``).
"""

from __future__ import annotations

import base64
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from .. import codecs
from ..codecs.base import Cells, Codec, DecodeOptions, Layout, Request, gives_order, is_built_in
from ..codecs.templates import ByteRows, Template, learn_template
from ..core.errors import DecodeError, InputError, OutageError, describe
from ..core.names import Order
from ..core.stages import doing
from ..core.tensors import SparseTensor, Tensor, Tensors, as_batch_of_one
from ..models.blame import patiently
from .base import MEMORY_BUDGET, Block, Column, regroup
from .fit import Fitter, needs_many

_MAX_TEMPLATES = 4
"""How many templates a reader keeps. A further one replaces the one that has matched the fewest rows."""
_MAX_TRIES = 4
"""The most tries to learn a template in one slice. The limit saves time on a column without a common layout."""
_WORTH_A_TEMPLATE = 8
"""No template is learnt once fewer rows than this are left."""
_PLAIN_GROUP = 1024
"""Rows that were decoded one by one are fitted in groups of this many."""

_ENVELOPES = {
    "dataframe_split",
    "dataframe_records",
    "instances",
    "signature_name",
    "inputs",
    "binData",
    "strData",
    "jsonData",
}
"""The keys of the JSON protocols. A dict with no other keys is a request, and not a set of named tensors."""

_Tagged = tuple[tuple[Layout, Order, bool], Block]
"""A pair of a tag and a block. The tag holds the ``layout``, ``columns`` and ``has_order`` of an ``Extracted``."""


@dataclass(frozen=True)
class Origin:
    """The format that a row's request came in, with what a reply in that format needs."""

    codec: Codec | None
    context: Any
    columns: Order = ()


@dataclass
class PayloadReader:
    """Reads columns of payloads. With ``fast`` it learns templates, and keeps them from one slice to the next."""

    codec: Codec | None
    options: DecodeOptions
    fast: bool = True
    most_bytes: int = MEMORY_BUDGET
    """A bound on the rows that wait to be joined into one block."""
    _templates: list[tuple[Template, Origin]] = field(default_factory=list)

    def read(
        self, column: Column, fitter: Fitter, origins: dict[int, Origin] | None = None
    ) -> Iterator[Block]:
        """Yields the column's fitted blocks. ``origins``, if given, is filled in for every row that could be read."""
        for (layout, columns, has_order), block in regroup(
            self._extract(column, fitter, origins), _PLAIN_GROUP, self.most_bytes
        ):
            if (fitted := fitter.fit(block, layout, False, columns, has_order)) is not None:
                yield fitted

    def _extract(
        self, column: Column, fitter: Fitter, origins: dict[int, Origin] | None
    ) -> Iterator[_Tagged]:
        left, as_bytes = np.ones(len(column), bool), functools.cache(lambda: ByteRows.of(column))
        for template, origin in self._templates:
            yield from _matching(template, origin, as_bytes(), left, origins)
        tries = _MAX_TRIES if self.fast else 0
        for row, value in _left_over(column, left):
            if (read := self._read_one(row, value, fitter)) is None:
                continue
            origin, request = read
            if origins is not None:
                origins[row] = origin
            tag = request.layout, request.columns, gives_order(origin.codec)
            for slot, instance in enumerate(request.instances):
                yield tag, Block(np.array([row]), np.array([slot]), as_batch_of_one(instance))
            if tries and is_payload(value) and left.sum() >= _WORTH_A_TEMPLATE:
                tries -= 1
                if (learnt := self._learn(value, origin, request)) is not None:
                    yield from _matching(learnt, origin, as_bytes(), left, origins)

    def _read_one(self, row: int, value: Any, fitter: Fitter) -> tuple[Origin, Request] | None:
        decode = functools.partial(read_value, value, self.codec, self.options)
        try:
            codec, request = fitter.failures.attempt("decode", decode)
            if not fitter.many and len(request.instances) != 1:
                raise InputError(needs_many(len(request.instances) + request.left_out))
        except (DecodeError, InputError) as error:
            fitter.failures.add_error(row, error)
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
    """Yields each row that the mask ``left`` still marks, and unmarks it. A template may unmark others meanwhile."""
    values = column if isinstance(column, list) else column.cast(pa.large_binary())
    for row in np.flatnonzero(left).tolist():
        if left[row]:
            left[row] = False
            yield row, values[row] if isinstance(values, list) else values[row].as_py()


def _matching(
    template: Template, origin: Origin, offered: ByteRows, left: np.ndarray, origins: dict[int, Origin] | None
) -> Iterator[_Tagged]:
    """Decodes those of the rows ``left`` that match the template, and unmarks them."""
    rows = np.flatnonzero(left)
    for positions, tensors in template.match(offered[rows]):
        matched = rows[positions]
        left[matched] = False
        if origins is not None:
            origins.update(dict.fromkeys(matched.tolist(), origin))
        yield (template.layout, origin.columns, gives_order(origin.codec)), Block.of_rows(matched, tensors)


# Reading one row


def is_payload(value: Any) -> bool:
    return isinstance(value, bytes | str)


def is_envelope(value: Any) -> bool:
    """Whether the value is a JSON request that was already parsed into a dict."""
    return isinstance(value, Mapping) and bool(value) and _ENVELOPES.issuperset(value)


def read_value(value: Any, codec: Codec | None, options: DecodeOptions) -> tuple[Codec | None, Request]:
    """Reads one row. Gives the codec that read it, or None for a Python object, and the request."""
    if value is None:
        raise InputError("expected a value, got null")
    if isinstance(value, bytearray | memoryview):
        value = bytes(value)
    if is_payload(value):
        return _read_payload(value, codec, options)
    try:
        return _read_object(value, codec, options)
    except (DecodeError, InputError, ImportError, MemoryError, OutageError):
        raise
    except Exception as error:  # a row can be any Python object
        raise InputError(f"cannot read this {type(value).__name__}: {describe(error)}") from error


def _read_object(value: Any, codec: Codec | None, options: DecodeOptions) -> tuple[Codec | None, Request]:
    if is_envelope(value):
        return _read_payload(orjson.dumps(value, default=_jsonable), codec, options)
    parts = value if isinstance(value, Mapping) else {"0": value}
    if len(names := field_names(value)) == len(options.inputs or ()) > 1:
        parts = dict(zip(names, value, strict=True))
    tensors = {str(name): _tensor(part, str(name), options) for name, part in parts.items()}
    typed = all(hasattr(part, "dtype") or hasattr(part, "toArray") for part in parts.values())
    is_vector = len(names) > 1 and [tensor.shape for tensor in tensors.values()] == [(len(names),)]
    return None, Request([tensors], Layout.BARE, untyped=not typed, columns=names if is_vector else ())


def field_names(value: Any) -> tuple[str, ...]:
    """The names in a Spark Row, a named tuple, a NumPy record, or a Series that is a table's row. Otherwise none."""
    if isinstance(value, tuple):
        names = getattr(value, "__fields__", None) or getattr(value, "_fields", ())
    elif isinstance(value, np.void):
        names = value.dtype.names or ()
    else:
        names = value.index if type(value).__name__ == "Series" and hasattr(value, "iloc") else ()
    return tuple(names) if all(isinstance(name, str) for name in names) else ()


def _read_payload(payload: bytes | str, codec: Codec | None, options: DecodeOptions) -> tuple[Codec, Request]:
    try:
        with doing("decode", 1):
            reader, request = patiently(lambda: codecs.read(payload, codec, options))
        if not is_built_in(reader):
            request = dataclasses.replace(request, instances=[_checked(each) for each in request.instances])
        return reader, request
    except (DecodeError, ImportError, MemoryError, OutageError):
        raise
    except Exception as error:  # Any other error from a user's codec also fails only this row.
        raise DecodeError(describe(error)) from error


def _checked(tensors: Tensors) -> Tensors:
    """Checks that a user's codec returned arrays, and gives their strings the dtype ``object``."""
    checked = {}
    for name, tensor in tensors.items():
        is_tensor = isinstance(tensor, np.ndarray | np.generic | SparseTensor)
        if not is_tensor or tensor.dtype.kind not in "biufOUS":
            got = getattr(tensor, "dtype", type(tensor).__name__)
            raise DecodeError(
                f"input {name!r}: expected an array of numbers or strings from the codec, got {got}"
            )
        dtype = object if tensor.dtype.kind in "US" else None
        checked[name] = tensor if isinstance(tensor, SparseTensor) else np.asarray(tensor, dtype)
    return checked


def _jsonable(value: Any) -> Any:
    return {"b64": base64.b64encode(value).decode()} if isinstance(value, bytes) else value.tolist()


def _tensor(value: Any, name: str, options: DecodeOptions) -> Tensor:
    if hasattr(value, "toArray"):  # a Spark ML vector
        if hasattr(value, "indices"):
            return SparseTensor(np.array([value.indices], np.int64), np.array(value.values), (value.size,))
        value = value.toArray()
    if hasattr(value, "detach"):  # a torch tensor
        value = value.detach().cpu().numpy()
    if np.ma.is_masked(value):
        raise InputError(f"input {name!r}: expected numbers or strings, got a masked element")
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return np.asarray(value)
    shape, leaves = _flatten(value, name, options)
    return _leaf_array(leaves, name).reshape(shape)


def _flatten(value: Any, name: str, options: DecodeOptions) -> tuple[list[int], list[Any]]:
    """The shape of nested lists, and their innermost values in order. Raises if they are ragged or hold a None."""
    shape: list[int] = []
    level = [value]
    while True:
        level = [item.tolist() if hasattr(item, "tolist") else item for item in level]
        if options.cells is Cells.NULL_IS_NAN and shape:
            level = [np.nan if item is None else item for item in level]
        lengths = {len(item) if isinstance(item, list | tuple) else None for item in level}
        if any(item is None for item in level):
            raise InputError(f"input {name!r}: expected numbers or strings, got a null element")
        if len(lengths) > 1:
            found = " and ".join(sorted("a scalar" if n is None else str(n) for n in list(lengths)[:4]))
            raise InputError(
                f"input {name!r}: expected an even shape, got a ragged array with lengths {found}"
            )
        if not level or (size := lengths.pop()) is None:
            return shape, level
        shape.append(size)
        options.limits.check_shape(shape, f"input {name!r}")
        level = [part for item in level for part in item]


def _leaf_array(leaves: list[Any], name: str) -> np.ndarray:
    types = set(map(type, leaves))
    if types in ({str}, {bytes}):
        return np.array(leaves, object)
    if types == {bool}:
        return np.array(leaves, bool)
    if not types <= {int, float}:
        found = ", ".join(sorted(kind.__name__ for kind in types))
        advice = "; pass an image as the bytes of its file" * ("Image" in found)
        raise InputError(f"input {name!r}: expected all numbers or all strings, got {found}{advice}")
    largest = max((abs(leaf) for leaf in leaves if type(leaf) is int), default=0)
    try:
        if types == {int} or largest <= 2**53:
            return np.array(leaves, np.int64 if types == {int} else np.float64)
    except OverflowError:
        pass
    raise InputError(
        f"input {name!r}: expected numbers that int64 or float64 holds exactly, got a larger integer"
    )
