"""One row's value, a payload or a Python object, as the records of a table."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...codecs.base import Cells, Codec, DecodeOptions, Layout, Request
from ...columns.reading import is_binary, is_list, is_text
from ...columns.table import TableSpec
from ...errors import InputError
from ...names import are_numbered
from ...tensors import BYTES, STRING, Limits, SparseTensor, Tensors, TensorSpec
from .payloads import Origin
from .values import field_names, is_envelope, is_payload, read_value


class Record(NamedTuple):
    names: tuple[str, ...]
    """Empty where the values have only an order."""
    values: Sequence[Any]


@dataclasses.dataclass
class RecordReader:
    spec: TableSpec
    codec: Codec | None
    limits: Limits
    most_instances: int | None

    def __post_init__(self) -> None:
        # They tell the formats which keys are ours, and that a lone text column takes any text as it is.
        types = {column.name: column.likely_type for column in self.spec.columns}
        inputs = {
            name: TensorSpec(STRING if is_text(type) else BYTES if is_binary(type) else "float64")
            for name, type in types.items()
        }
        self._options = DecodeOptions(self.limits, inputs or None, (), self.most_instances, Cells.AS_THEY_ARE)
        self._lists = {name for name, type in types.items() if is_list(type)}

    def read(self, value: Any) -> tuple[Origin, list[Record], int]:
        """The row's records, and how many more it has that were left unread."""
        if (
            value is None
            or is_payload(value)
            or is_envelope(value)
            or isinstance(value, bytearray | memoryview)
        ):
            codec, request = read_value(value, self.codec, self._options)
            return Origin(codec, request.context), self._of_request(request), request.left_out
        return Origin(None, None), [self._of_object(value)], 0

    def _of_object(self, value: Any) -> Record:
        if isinstance(value, Mapping):
            return Record(tuple(map(str, value)), list(value.values()))
        names = field_names(value)
        value = value.toArray() if hasattr(value, "toArray") else value
        value = value.tolist() if hasattr(value, "tolist") else value
        return Record(names, value if isinstance(value, list | tuple) and not self._is_one_list else [value])

    @property
    def _is_one_list(self) -> bool:
        return len(self.spec.columns) == len(self._lists) == 1

    def _of_request(self, request: Request) -> list[Record]:
        records = []
        for tensors in request.instances:
            values = {name: self._as_lists(name, tensor) for name, tensor in tensors.items()}
            if not self._has_rows_on_axis_0(tensors, request.layout):
                records.append(self._of_instance(values, request.columns))
                continue
            counts = {len(value) if isinstance(value, list) else None for value in values.values()}
            if len(counts) > 1 or None in counts:
                raise InputError("expected the same number of values in every column")
            rows = zip(*values.values(), strict=True)
            records += (
                self._of_instance(dict(zip(values, row, strict=True)), request.columns) for row in rows
            )
        return records

    def _as_lists(self, name: str, tensor: Any) -> Any:
        self.limits.check_shape(tensor.shape, f"input {name!r}")
        return (tensor.to_dense() if isinstance(tensor, SparseTensor) else tensor).tolist()

    def _has_rows_on_axis_0(self, tensors: Tensors, layout: Layout) -> bool:
        if layout in (Layout.BATCHED, Layout.INSTANCES):
            return layout is Layout.BATCHED
        if self._is_a_vector(tensors):
            return next(iter(tensors.values())).ndim == 2
        return all(tensor.ndim > (name in self._lists) for name, tensor in tensors.items())

    def _is_a_vector(self, tensors: Mapping[str, Any]) -> bool:
        """One tensor that holds all the columns."""
        if len(tensors) > 1 or self._is_one_list:
            return False
        return list(tensors) == ["0"] or not (self.spec.is_open or self.spec.find(list(tensors)))

    def _of_instance(self, values: dict[str, Any], columns: tuple[str, ...]) -> Record:
        first = next(iter(values.values()))
        if self._is_a_vector(values) and isinstance(first, list):
            return Record(columns, first)
        # KServe gives a column the shape [rows, 1].
        cells = [
            v[0] if type(v) is list and len(v) == 1 and n not in self._lists else v for n, v in values.items()
        ]
        if are_numbered(list(values)) and not self.spec.find(list(values)):
            return Record((), [cells[position] for position in np.argsort(list(map(int, values)))])
        return Record(tuple(values), cells)
