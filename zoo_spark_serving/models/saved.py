"""The folder that ``scorer.save`` writes, with a model, its signature, its samples and its steps.

The manifest, ``zoo-model.json``, describes these parts and has a digest of every other file. A part is stored as plain
data where it can be. Otherwise it is a pickle, which needs ``trust=True`` to open.
"""

from __future__ import annotations

import base64
import contextlib
import contextvars
import functools
import hashlib
import json
import logging
import platform
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..core.columns.ddl import ddl_of, parse_ddl
from ..core.columns.table import ColumnSpec, TableSpec, table_in
from ..core.errors import ConfigError, describe, require_trust, reraised, without_secrets
from ..core.secret import is_variable_name, note_secrets, secrets_pickled
from ..core.tensors import BYTES, STRING, SparseTensor, Tensor, Tensors, TensorSpec, dtype_of
from ..core.tracebacks import warn
from ..processing.saving import is_built_in, spec_of, step_from_spec
from ..processing.steps import chain, parts_of
from ..storage.base import LocalLocation, Location, hidden_beside, publish
from ..storage.remote import explained, location_of
from ..version import __version__
from .base import KeptChoice, Package, Recipe, SavedEngine, Step, Traits
from .files import MANIFEST, WEIGHTS, chunks_of, folder_marked_by, inside, read_json
from .libraries import Versions, difference, refuse_misreading, suspecting
from .opening import ModelKind, Opener, first_answer, with_options, without_prompt
from .options import Model
from .pickling import dumps, libraries_of, loads
from .pickling.content import is_digest, plain_secrets_in, short_digest
from .reasons import Explained

log = logging.getLogger(__name__)

FORMAT_VERSION = 7
"""The newest format. 2 added ``name_orders``, 3 added tables, ``output_type`` and options, 4 added ``traits``,
5 added prompts, typed replies and endpoints, 6 added probabilities, reasons and a classifier's own classes, and
7 added the engine, ``TorchResize`` and timm's embeddings."""
_ENGINE_FILE = "engine.onnx"
_MOST_SAMPLES = 2
"""Only this many samples are saved, the smallest ones."""
_TYPE_FIELDS = ("type", "seen")
"""The fields of a ``ColumnSpec`` that hold Arrow types. They are saved as Spark DDL."""
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

_is_saving = contextvars.ContextVar("_is_saving", default=False)
is_saving = _is_saving.get
"""Whether the pickle that is being made is for a saved folder, and not for this job's workers."""


class SavedFolderKind(ModelKind):
    """This is the folder that ``scorer.save`` writes. Every later release opens it.

    - ``zoo-model.json`` has the format's version, the libraries' versions, the signature, the steps, and a digest
      of every other file. ``model_version`` is a digest of this file, unless you set ``"version"`` in it.
    - ``weights/`` has the model in its library's own format.
    - ``samples.json`` has the ``example``, if one was given. Rows of a job are never stored.
    - ``engine.onnx`` has the int8 graph, if a ``tolerance`` chose one.
    - ``*.pkl`` files have whatever is Python code. They need ``trust=True``, and the same minor version of Python.

    A torch module is exported, and the export is compared with it. If they differ, the module is pickled.
    Functions, your own steps, and most scikit-learn models are pickled too.

    A folder with a missing or changed file is refused. The digests detect damage, and not tampering. With
    ``overwrite=True`` the path is briefly absent, so give a running stream a new folder.

    Other versions:
        A folder moves forward to later libraries, with a warning if it holds a pickle. It does not always move
        back. torch 2.6 and 2.7 read no later archive, and XGBoost before 3.1 would misread a later model, so both
        are refused. To save for an older cluster, save under its versions.

    Remote filesystems:
        A URI such as ``hdfs://`` or ``s3a://`` goes through the Hadoop connectors of the running Spark session.
        Without a session, or under Spark Connect, it goes through ``pyarrow.fs``. A model's path without a scheme
        is always local.
    """

    def open_path(self, path: Path, opener: Opener) -> Package | None:
        folder = folder_marked_by(MANIFEST, path)
        return open_folder(folder, opener) if folder else None


def save_folder(package: Package, path: str, overwrite: bool, opener: Opener) -> None:
    """Saves to a local path or a URI. Readers see the old folder, no folder or the whole new one."""
    shown, is_remote = without_secrets(path), opener.is_remote(path)
    check = functools.partial(_check_replaceable, shown, overwrite)
    with explained("save the model to", path, Exception if is_remote else OSError):
        target = location_of(path) if is_remote else LocalLocation.of(path)
        check(target)
        staged = hidden_beside(target)
        try:
            with staged.written_locally() as folder:
                reasons = write_folder(package, folder, opener.kinds)
            publish(staged, target, check, last=MANIFEST)
        finally:
            staged.delete()
    if reasons:
        warn(f"{shown} will need trust=True to load: {'; '.join(reasons)}")


def _check_replaceable(shown: str, overwrite: bool, old: Location) -> None:
    """An empty folder may always be replaced, a saved model only with ``overwrite``, and anything else never."""
    if (names := old.names()) and MANIFEST not in names:
        raise ConfigError(
            f"{shown} exists and is not a saved model, so it is left alone; choose another path"
        )
    if names and not overwrite:
        raise ConfigError(f"{shown} already holds a model; choose another path, or pass overwrite=True")


def write_folder(package: Package, folder: Path, kinds: Sequence[ModelKind]) -> list[str]:
    """Makes the folder on this machine. It returns the reasons why opening it will need trust."""
    folder.mkdir(parents=True)
    reasons = None
    if isinstance(explained := package.recipe, Explained):  # The model inside is saved as it would be alone.
        package = replace(package, recipe=explained.recipe)
        reasons = {"explain": explained.count, "background": explained.background}
    with secrets_pickled() as secrets:
        format, table = package.format, table_in(package.inputs)
        inputs = (
            {} if table and table.is_for_a_prompt else package.inputs or {}
        )  # The prompt names its columns.
        content: dict[str, Any] = {
            # A version that is a name is saved. A version that is a digest is worked out again on opening, since a
            # saved digest would stay the same after a change to the folder.
            "version": None if is_digest(package.version) else package.version,
            "inputs": {name: _spec_to_json(spec) for name, spec in inputs.items()} or None,
            "format": format if isinstance(format, str) else _write_own_code(folder, "format", format),
            "preprocess": _write_steps(folder, "preprocess", package.preprocess),
            "postprocess": _write_steps(folder, "postprocess", package.postprocess),
            "model": first_answer(kind.save(without_prompt(package)[1], folder) for kind in kinds)
            or write_pickle(folder, "model", package.recipe, "the model is Python code"),
            "samples": write_samples(folder, package.samples),
        }
    optional = {
        "name_orders": package.name_orders,
        "output_type": package.output_type,
        "traits": package.traits != Traits() and vars(package.traits),
        "secrets": sorted(secrets),
        "reasons": reasons,
        "probabilities": getattr(package.recipe, "gives_probabilities", False),
        "engine": package.engine and _write_engine(folder, package.engine),
    }
    content |= {name: value for name, value in optional.items() if value}
    _refuse_plain_secrets(content["model"].get("options"), "zs.Model")
    write_manifest(folder, content, libraries_of((package.recipe, package.preprocess, package.postprocess)))
    entries = [content["model"], content["format"], *content["preprocess"], *content["postprocess"]]
    return [entry["reason"] for entry in entries if isinstance(entry, dict) and "reason" in entry]


def open_folder(folder: Path, opener: Opener) -> Package:
    manifest = _read_manifest(folder)
    note_secrets(secrets_named_in(folder / MANIFEST) if opener.trust else ())
    try:
        libraries = manifest.get("written_with", {}).get("libraries", {})  # The first release recorded none.
        refuse_misreading(libraries)
        with suspecting(other := difference(libraries, "It was saved with")):
            package = _read_package(folder, manifest, opener)
    except (KeyError, TypeError, AttributeError) as error:
        raise ConfigError(f"{MANIFEST} is damaged: {describe(error)}") from error
    if other and manifest["model"]["kind"] == "pickle":
        log.warning("%s holds a pickle, which only its own libraries are sure to read. %s", folder, other)
    return package


def _read_package(folder: Path, manifest: dict[str, Any], opener: Opener) -> Package:
    format, digest = manifest["format"], hashlib.sha256(json.dumps(manifest, sort_keys=True).encode())
    package = Package(
        preprocess=_read_steps(folder, manifest["preprocess"], opener.trust),
        postprocess=_read_steps(folder, manifest["postprocess"], opener.trust),
        format=format if isinstance(format, str) else read_pickle(folder, format, opener.trust),
        recipe=_read_model(folder, manifest["model"], opener),
        inputs={name: _spec_from_json(spec) for name, spec in (manifest["inputs"] or {}).items()} or None,
        version=str(manifest["version"] or short_digest(digest.hexdigest())),
        samples=read_samples(folder, manifest["samples"]),
        name_orders=tuple(tuple(map(str, order)) for order in manifest.get("name_orders", ())),
        output_type=manifest.get("output_type"),
        traits=Traits(**manifest.get("traits", {})),
        engine=_read_engine(folder, manifest["engine"]) if "engine" in manifest else None,
    )
    if "reasons" in manifest:
        options = Model(None, **manifest["reasons"])
        return replace(package, recipe=with_options(Package(package.recipe), options).recipe)
    return package


def write_manifest(folder: Path, content: dict[str, Any], libraries: Versions) -> None:
    """Writes the manifest. Call this last, since the manifest records a digest of each file in the folder."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    digests = {path.relative_to(folder).as_posix(): _sha256(path) for path in files}
    writer = {"zoo-spark-serving": __version__, "python": platform.python_version(), "libraries": libraries}
    manifest = {"format_version": _format_of(content), "written_with": writer, **content, "files": digests}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", "utf-8")


def _format_of(content: dict[str, Any]) -> int:
    """Returns the lowest format that holds the content. An older release then refuses only what it would misread."""
    has_torch_resize = any("TorchResize" in step for step in content["preprocess"])
    if "engine" in content or has_torch_resize or "output" in content["model"].get("head", ()):
        return 7
    steps = [step for step in content["postprocess"] if "kind" not in step]
    names_classes = any("Probabilities" in step or "classes" in next(iter(step.values())) for step in steps)
    if names_classes or "reasons" in content or "probabilities" in content:
        return 6
    has_prompt = any("Prompt" in step for step in content["preprocess"])
    if has_prompt or "reply_type" in content["model"] or content["model"]["kind"] == "endpoint":
        return 5
    if "traits" in content:
        return 4
    has_table = any("columns" in spec for spec in (content["inputs"] or {}).values())
    if has_table or "output_type" in content or "options" in content["model"]:
        return 3
    return 2 if "name_orders" in content else 1


def _read_manifest(folder: Path) -> dict[str, Any]:
    """Returns the manifest, after checking that every file that it lists is there and unchanged."""
    if not (folder / MANIFEST).is_file():
        raise ConfigError(f"it has no {MANIFEST}, so it is not a saved model, or not yet a whole one")
    manifest = read_json(folder / MANIFEST)
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ConfigError(
            f"it was saved in folder format {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade zoo-spark-serving"
        )
    if version not in range(1, FORMAT_VERSION + 1) or not isinstance(manifest.get("files"), dict):
        raise ConfigError(f"{MANIFEST} is damaged: it lacks format_version or files")
    for name, digest in manifest["files"].items():
        if not inside(folder, name).is_file():
            raise ConfigError(f"{name} is missing; the folder is incomplete or still being copied")
        if _sha256(inside(folder, name)) != digest:
            raise ConfigError(f"{name} differs from what was saved; it is damaged or still being copied")
    return manifest


def secrets_named_in(file: Path) -> list[str]:
    """Returns the names of the Secrets in a manifest. A damaged one is reported later, when the folder is opened."""
    with contextlib.suppress(ConfigError, AttributeError, TypeError):
        return list(filter(is_variable_name, read_json(file).get("secrets", ())))
    return []


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    for chunk in chunks_of(path):
        digest.update(chunk)
    return digest.hexdigest()


def write_model_file(
    folder: Path, name: str, write: Callable[[Path], Any], options: Model | None = None
) -> dict[str, Any] | None:
    """Saves a model that is one file, which ``open_file`` of its kind will read, and returns the manifest's entry.

    It returns None if JSON cannot hold the ``options``. The model is then pickled together with them.
    """
    if (plain := options.as_json() if options else {}) is None:
        return None
    (folder / WEIGHTS).mkdir()
    write(folder / WEIGHTS / name)
    return {"kind": "file", "file": f"{WEIGHTS}/{name}", **({"options": plain} if plain else {})}


def _read_model(folder: Path, entry: dict[str, Any], opener: Opener) -> Recipe:
    if entry["kind"] == "file":
        options = Model(None, **entry.get("options", {}))
        return with_options(Package(opener.open_file(inside(folder, entry["file"]))), options).recipe
    if entry["kind"] == "pickle":
        return read_pickle(folder, entry, opener.trust)
    if (recipe := first_answer(kind.read(entry, folder, opener) for kind in opener.kinds)) is None:
        raise ConfigError(
            f"it holds a model of the unknown kind {entry['kind']!r}; upgrade zoo-spark-serving"
        )
    return recipe


def write_pickle(folder: Path, stem: str, value: Any, reason: str) -> dict[str, Any]:
    """Pickles the value into the folder, and returns the manifest's entry for it.

    ``reason`` tells the user why this part could not be saved as plain data.
    """
    token = _is_saving.set(True)
    try:
        pickled = dumps(value, f"the {stem}")
    finally:
        _is_saving.reset(token)
    _refuse_plain_secrets(value, f"the {stem}", pickled)
    (folder / f"{stem}.pkl").write_bytes(pickled)
    return {"kind": "pickle", "file": f"{stem}.pkl", "python": _PYTHON, "reason": reason}


def _write_own_code(folder: Path, stem: str, value: Any) -> dict[str, Any]:
    """Pickles a step or a codec of the user's. ``stem`` is a file name such as ``preprocess-0`` or ``format``."""
    name = getattr(value, "__name__", type(value).__name__)
    return write_pickle(folder, stem, value, f"its {stem.partition('-')[0]} {name} is Python code")


def _refuse_plain_secrets(value: Any, what: str, stored: bytes | None = None) -> None:
    """Raises ``ConfigError`` if the value holds what looks like an API key or a password.

    ``stored`` is the value's pickle, if it has one. A secret that is not in the pickle is allowed, such as one in a
    module that the pickle refers to only by name.
    """
    for secret in plain_secrets_in(value):
        if stored is None or secret.holder in stored:
            raise ConfigError(
                f"{what} holds what looks like an API key or a password{f', in {secret!r}' if secret.path else ''}, "
                "and anyone who can read the saved folder could read it. Keep it in an environment variable, and "
                'use zs.Secret("ITS_NAME").get() where the model needs the value'
            )


def read_pickle(folder: Path, entry: dict[str, Any], trust: bool) -> Any:
    require_trust(trust, f"{entry['file']} is a pickle")
    if entry["python"] != _PYTHON:  # A pickle can hold bytecode, on which another Python would crash.
        raise ConfigError(
            f"{entry['file']} was pickled by Python {entry['python']} and this is {_PYTHON}; save the model "
            "again with this one"
        )
    with reraised(ConfigError, f"{entry['file']} cannot be unpickled here"):
        return loads(inside(folder, entry["file"]).read_bytes())


def _write_engine(folder: Path, saved: SavedEngine) -> dict[str, Any]:
    choice = saved.choice and dict(vars(saved.choice))
    if choice and choice["graph"] is not None:
        choice["graph"].tofile(folder / _ENGINE_FILE)
        choice["graph"] = _ENGINE_FILE
    return {**vars(saved), "choice": choice}


def _read_engine(folder: Path, entry: dict[str, Any]) -> SavedEngine:
    if choice := entry["choice"]:
        graph = np.fromfile(inside(folder, choice["graph"]), np.uint8) if choice["graph"] else None
        choice = KeptChoice(**choice | {"graph": graph})
    return SavedEngine(**entry | {"choice": choice})


def _write_steps(folder: Path, stage: str, steps: Step | None) -> list[dict[str, Any]]:
    entries = []
    for index, step in enumerate(parts_of(chain(steps))):
        if not is_built_in(step):
            entries.append(_write_own_code(folder, f"{stage}-{index}", step))
            continue
        entries.append(spec := spec_of(step))
        if tokenize := spec.get("Tokenize"):  # A tokenizer is too long for the manifest.
            (folder / (name := f"{stage}-{index}-tokenizer.json")).write_text(tokenize["tokenizer"], "utf-8")
            tokenize["tokenizer"] = name
    return entries


def _read_steps(folder: Path, entries: list[dict[str, Any]], trust: bool) -> Step | None:
    steps = []
    for entry in entries:
        if tokenize := entry.get("Tokenize"):
            entry = {"Tokenize": {**tokenize, "tokenizer": inside(folder, tokenize["tokenizer"])}}
        steps.append(read_pickle(folder, entry, trust) if "kind" in entry else step_from_spec(entry))
    return chain(steps)


def _spec_to_json(spec: TensorSpec) -> dict[str, Any]:
    if not isinstance(spec, TableSpec):
        return vars(spec)
    columns = list(map(_column_to_json, spec.columns))
    return {"columns": columns, "is_open": spec.is_open, "by_position": spec.by_position}


def _column_to_json(column: ColumnSpec) -> dict[str, Any]:
    # The two fields that are left out are learnt from the model whenever it is opened.
    plain = {name: value for name, value in vars(column).items() if name not in ("texts", "nulls_go_apart")}
    for name in _TYPE_FIELDS:
        try:
            plain[name] = None if plain[name] is None else ddl_of(parse_ddl(ddl_of(plain[name])))
        except ConfigError:  # A type such as an interval could not be read back. The column is then not cast.
            plain[name] = None
    if not isinstance(column.example, bool | int | float | None):
        plain["example"] = str(column.example)  # A date or a decimal is read back from its text.
    return plain


def _spec_from_json(plain: dict[str, Any]) -> TensorSpec:
    if "columns" not in plain:
        return TensorSpec(**plain)
    columns = [
        ColumnSpec(**column | {name: column[name] and parse_ddl(column[name]) for name in _TYPE_FIELDS})
        for column in plain["columns"]
    ]
    return TableSpec(columns, plain["is_open"], plain["by_position"])


def write_samples(folder: Path, samples: list[Tensors]) -> str | None:
    if not samples:
        return None
    smallest = sorted(samples, key=lambda sample: sum(tensor.nbytes for tensor in sample.values()))
    plain = [
        {name: _to_json(tensor) for name, tensor in sample.items()} for sample in smallest[:_MOST_SAMPLES]
    ]
    (folder / "samples.json").write_text(json.dumps(plain), "utf-8")
    return "samples.json"


def read_samples(folder: Path, name: str | None) -> list[Tensors]:
    plain = read_json(inside(folder, name)) if name else []
    return [{name: _from_json(tensor) for name, tensor in sample.items()} for sample in plain]


def _to_json(tensor: Tensor) -> dict[str, Any]:
    if isinstance(tensor, SparseTensor):
        return {"shape": tensor.shape, "indices": _to_json(tensor.indices), "values": _to_json(tensor.values)}
    dtype = dtype_of(tensor)
    data: Any
    if dtype in (STRING, BYTES):
        data = [_base64(item) if dtype == BYTES else item for item in tensor.ravel().tolist()]
    else:
        data = _base64(tensor.astype(np.dtype(dtype).newbyteorder("<")).tobytes())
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


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
