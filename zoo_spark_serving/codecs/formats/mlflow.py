"""``mlflow``: the tables that MLflow's scoring server takes, as ``dataframe_split`` or ``dataframe_records``.

That server also takes ``instances`` and ``inputs``, which ``tf_serving.py`` reads.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...core.errors import DecodeError
from ...core.tensors import BYTES
from ..base import Answer, Codec, DecodeOptions, Request
from ..contents import resolve_contents
from ..reading import Budget, show, specs_for
from ..templates.json import JsonTemplate
from ..wire import b64, json_text
from ..wire.json_tables import lists_records, read_table, rows_of_records
from ..wire.json_tensors import expect, is_b64, is_sparse, widened, writable
from ..writing import Arrays, holds_bytes, instances_of, map_objects
from .base import JsonCodec

_SPLIT, _RECORDS = "dataframe_split", "dataframe_records"


class MlflowCodec(JsonCodec):
    name = "mlflow"
    own_keys = rb'"dataframe_(split|records)"\s*:'
    template = JsonTemplate

    def recognise_request(self, document: dict[str, Any]) -> Codec | None:
        split, records = document.get(_SPLIT), document.get(_RECORDS)
        is_split = type(split) is dict and not (is_sparse(split) or is_b64(split))
        return self if is_split or records == [] or lists_records(records) else None

    def read(self, document: Any, options: DecodeOptions) -> Request:
        check_no_params(expect(document, dict, "an MLflow request"))
        (names, rows), budget = _table(document, options), Budget(options.limits, options.cells)
        request = read_table(names, _with_bytes(names, rows, options), options, budget)
        return resolve_contents(request, options, budget)

    def encode(self, tensors: Arrays) -> str:
        return json_text.dump({_RECORDS: [widened(tensors)]}).decode()

    def reply(self, answer: Answer) -> bytes:
        if answer.error is not None:
            return json_text.dump({"error_code": "BAD_REQUEST", "message": answer.error})
        rows = instances_of(answer, holds_nulls=True)
        return json_text.dump({"predictions": [writable(_with_base64(row)) for row in rows]})


def check_no_params(document: dict[str, Any]) -> None:
    if params := document.get("params"):
        raise DecodeError(
            f"expected no 'params' in a request, got {show(params)}. Rows share one call of the model, "
            "so give them to zs.Model(..., params=...)"
        )


def _table(document: dict[str, Any], options: DecodeOptions) -> tuple[list[str], list[Any]]:
    """Returns the column names, which may be none, and the rows."""
    if (_SPLIT in document) == (_RECORDS in document):
        raise DecodeError(
            f"an MLflow request needs one of {_SPLIT!r} and {_RECORDS!r}, found keys {show(list(document))}"
        )
    if _SPLIT in document:
        return _split(expect(document[_SPLIT], dict, repr(_SPLIT)))
    records = expect(document[_RECORDS], list, repr(_RECORDS))
    return rows_of_records(records, repr(_RECORDS), options) if lists_records(records) else ([], records)


def _split(table: dict[str, Any]) -> tuple[list[str], list[Any]]:
    if "data" not in table or not table.keys() <= {"columns", "data", "index"}:
        raise DecodeError(
            f"{_SPLIT!r} needs 'data', and may have 'columns' and 'index'; found keys {show(list(table))}"
        )
    columns = [] if table.get("columns") is None else expect(table["columns"], list, "'columns'")
    names = [str(name) if type(name) is int else expect(name, str, "each of 'columns'") for name in columns]
    return names, expect(table["data"], list, "'data'")


def _with_bytes(names: list[str], rows: list[Any], options: DecodeOptions) -> list[Any]:
    """MLflow sends a binary column as base64 strings. This marks them as ``{"b64": ...}``, so they are decoded."""
    if all(spec.dtype != BYTES for spec in (options.inputs or {}).values()):
        return rows
    specs = specs_for(names, options)
    for position in (at for at, name in enumerate(names) if name in specs and specs[name].dtype == BYTES):
        for row in rows[: options.most_instances]:
            if type(row) is list and position < len(row) and type(row[position]) is str:
                row[position] = {"b64": row[position]}
    return rows


def _with_base64(outputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {
        name: map_objects(each, b64.encode) if holds_bytes(each) else each for name, each in outputs.items()
    }
