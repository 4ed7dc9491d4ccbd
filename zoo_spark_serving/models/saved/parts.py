"""The parts of a model folder: a model file, steps, samples, and pickles of what cannot be plain data."""

from __future__ import annotations

import base64
import contextlib
import contextvars
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ...core.columns.ddl import ddl_of, parse_ddl
from ...core.columns.table import ColumnSpec, TableSpec
from ...core.errors import ConfigError, require_trust, reraised
from ...core.tensors import BYTES, STRING, SparseTensor, Tensor, Tensors, TensorSpec, dtype_of
from ...processing.saving import is_built_in, spec_of, step_from_spec
from ...processing.steps import chain, parts_of
from ..base import Step
from ..files import WEIGHTS, inside, read_json
from ..options import Model
from ..pickling import dumps, loads
from ..pickling.content import plain_secrets_in

MAX_SAMPLES = 2
_TYPES = ("type", "seen")
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

_is_saving = contextvars.ContextVar("_is_saving", default=False)
is_saving = _is_saving.get
"""Whether the pickle that is being made is one for a saved folder, and not for this job's workers."""


def write_model_file(
    folder: Path, name: str, write: Callable[[Path], Any], options: Model | None = None
) -> dict[str, Any] | None:
    """The manifest's entry for a model that is one file, which its kind will open like any other.

    None where the ``options`` are more than plain data, so that the model is pickled with them.
    """
    if (plain := options.as_json() if options else {}) is None:
        return None
    (folder / WEIGHTS).mkdir()
    write(folder / WEIGHTS / name)
    return {"kind": "file", "file": f"{WEIGHTS}/{name}", **({"options": plain} if plain else {})}


def write_pickle(folder: Path, stem: str, value: Any, reason: str) -> dict[str, Any]:
    token = _is_saving.set(True)
    try:
        pickled = dumps(value, f"the {stem}")
    finally:
        _is_saving.reset(token)
    refuse_plain_secrets(value, f"the {stem}", pickled)
    (folder / f"{stem}.pkl").write_bytes(pickled)
    return {"kind": "pickle", "file": f"{stem}.pkl", "python": _PYTHON, "reason": reason}


def refuse_plain_secrets(value: Any, what: str, stored: bytes | None = None) -> None:
    """``stored`` is the value's pickle, which lacks the globals of a module that it only names."""
    for secret in plain_secrets_in(value):
        if stored is None or secret.holder in stored:
            raise ConfigError(
                f"{what} holds what looks like an API key or a password{f', in {secret!r}' if secret.path else ''}, "
                "and anyone who can read the saved folder could read it. Keep it in an environment variable, and "
                'use zs.Secret("ITS_NAME").get() where the model needs the value'
            )


def read_pickle(folder: Path, entry: dict[str, Any], trust: bool) -> Any:
    require_trust(trust, f"{entry['file']} is a pickle")
    if entry["python"] != _PYTHON:  # It can hold bytecode, on which another interpreter crashes.
        raise ConfigError(
            f"{entry['file']} was pickled by Python {entry['python']} and this is {_PYTHON}; save the model "
            "again with this one"
        )
    with reraised(ConfigError, f"{entry['file']} cannot be unpickled here"):
        return loads(inside(folder, entry["file"]).read_bytes())


def spec_to_json(spec: TensorSpec) -> dict[str, Any]:
    if not isinstance(spec, TableSpec):
        return vars(spec)
    columns = [
        {**vars(each), **{k: _stored_type(t) for k in _TYPES if (t := getattr(each, k)) is not None}}
        for each in spec.columns
    ]
    for column in columns:
        for name in ("texts", "nulls_go_apart"):  # These are learnt from the model whenever it is opened.
            column.pop(name, None)
        # A date or a decimal is read back from its text.
        column["example"] = (
            value if isinstance(value := column["example"], bool | int | float | None) else str(value)
        )
    return {"columns": columns, "is_open": spec.is_open, "by_position": spec.by_position}


def _stored_type(type: pa.DataType) -> str | None:
    """None for a type that could not be read back, such as an interval. Such a column is taken as it comes."""
    with contextlib.suppress(ConfigError):
        return ddl_of(parse_ddl(ddl_of(type)))
    return None


def spec_from_json(plain: dict[str, Any]) -> TensorSpec:
    if "columns" not in plain:
        return TensorSpec(**plain)
    columns = (
        ColumnSpec(**each | {k: each[k] and parse_ddl(each[k]) for k in _TYPES}) for each in plain["columns"]
    )
    return TableSpec(columns, plain["is_open"], plain["by_position"])


def write_part(folder: Path, stem: str, value: Any) -> Any:
    return value if isinstance(value, str) else write_pickle(folder, stem, value, _own_code(stem, value))


def read_part(folder: Path, entry: Any, trust: bool) -> Any:
    return entry if isinstance(entry, str) else read_pickle(folder, entry, trust)


def write_steps(folder: Path, stage: str, steps: Step | None) -> list[dict[str, Any]]:
    entries = []
    for index, step in enumerate(parts_of(chain(steps))):
        if not is_built_in(step):
            entries.append(write_pickle(folder, f"{stage}-{index}", step, _own_code(stage, step)))
            continue
        entries.append(spec := spec_of(step))
        if tokenize := spec.get("Tokenize"):  # Too long for the manifest, and useful as a file.
            (folder / (name := f"{stage}-{index}-tokenizer.json")).write_text(tokenize["tokenizer"], "utf-8")
            tokenize["tokenizer"] = name
    return entries


def read_steps(folder: Path, entries: list[dict[str, Any]], trust: bool) -> Step | None:
    steps = []
    for entry in entries:
        if tokenize := entry.get("Tokenize"):
            entry = {"Tokenize": {**tokenize, "tokenizer": inside(folder, tokenize["tokenizer"])}}
        steps.append(read_pickle(folder, entry, trust) if "kind" in entry else step_from_spec(entry))
    return chain(steps)


def write_samples(folder: Path, samples: list[Tensors]) -> str | None:
    if not samples:
        return None
    smallest = sorted(samples, key=lambda sample: sum(tensor.nbytes for tensor in sample.values()))
    plain = [{name: _to_json(tensor) for name, tensor in sample.items()} for sample in smallest[:MAX_SAMPLES]]
    (folder / "samples.json").write_text(json.dumps(plain), "utf-8")
    return "samples.json"


def read_samples(folder: Path, name: str | None) -> list[Tensors]:
    plain = read_json(inside(folder, name)) if name else []
    return [{name: _from_json(tensor) for name, tensor in sample.items()} for sample in plain]


def _own_code(stage: str, value: Any) -> str:
    return f"its {stage} {getattr(value, '__name__', type(value).__name__)} is Python code"


def _to_json(tensor: Tensor) -> dict[str, Any]:
    if isinstance(tensor, SparseTensor):
        return {"shape": tensor.shape, "indices": _to_json(tensor.indices), "values": _to_json(tensor.values)}
    dtype = dtype_of(tensor)
    data: Any
    if dtype in (STRING, BYTES):
        data = [_text(item) if dtype == BYTES else item for item in tensor.ravel().tolist()]
    else:
        data = _text(tensor.astype(np.dtype(dtype).newbyteorder("<")).tobytes())
    return {"dtype": dtype, "shape": tensor.shape, "data": data}


def _from_json(plain: dict[str, Any]) -> Any:
    if "indices" in plain:
        return SparseTensor(_from_json(plain["indices"]), _from_json(plain["values"]), tuple(plain["shape"]))
    dtype, data = plain["dtype"], plain["data"]
    if dtype in (STRING, BYTES):
        flat = np.array([base64.b64decode(item) if dtype == BYTES else item for item in data], object)
    else:
        flat = np.frombuffer(base64.b64decode(data), np.dtype(dtype).newbyteorder("<")).astype(dtype)
    return flat.reshape(plain["shape"])


def _text(content: bytes) -> str:
    return base64.b64encode(content).decode()
