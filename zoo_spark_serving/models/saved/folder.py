"""Our own model folder: the model, its signature, samples and processing, saved as one."""

from __future__ import annotations

import functools
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...core.errors import ConfigError, describe
from ...core.secret import note_secrets, secrets_pickled
from ...storage.base import Location, hidden_beside, publish
from ...storage.local import LocalLocation
from ...storage.remote import explained, location_of, without_secrets
from ..base import Package, Recipe, Traits
from ..digests import is_digest
from ..files import MANIFEST, folder_marked_by, inside
from ..libraries import difference, refuse_misreading, suspecting
from ..opening import ModelKind, Opener, first_answer, with_options
from ..options import Model
from ..pickling import libraries_of
from . import parts
from .manifest import libraries_in, manifest_digest, read_manifest, secrets_named_in, write_manifest

log = logging.getLogger(__name__)


class SavedFolderKind(ModelKind):
    def open_path(self, path: Path, opener: Opener) -> Package | None:
        folder = folder_marked_by(MANIFEST, path)
        return open_folder(folder, opener) if folder else None


def open_folder(folder: Path, opener: Opener) -> Package:
    manifest = read_manifest(folder)
    note_secrets(secrets_named_in(folder / MANIFEST) if opener.trust else ())
    try:
        refuse_misreading(libraries_in(manifest))
        other = difference(libraries_in(manifest), "It was saved with")
        with suspecting(other):
            package = _read_package(folder, manifest, opener)
    except (KeyError, TypeError, AttributeError) as error:
        raise ConfigError(f"{MANIFEST} is damaged: {describe(error)}") from error
    if other and manifest["model"]["kind"] == "pickle":
        log.warning("%s holds a pickle, which only its own libraries are sure to read. %s", folder, other)
    return package


def _read_package(folder: Path, manifest: dict[str, Any], opener: Opener) -> Package:
    return Package(
        preprocess=parts.read_steps(folder, manifest["preprocess"], opener.trust),
        postprocess=parts.read_steps(folder, manifest["postprocess"], opener.trust),
        format=parts.read_part(folder, manifest["format"], opener.trust),
        recipe=_read_model(folder, manifest["model"], opener),
        inputs={name: parts.spec_from_json(spec) for name, spec in (manifest["inputs"] or {}).items()}
        or None,
        version=str(manifest["version"] or manifest_digest(manifest)),
        samples=parts.read_samples(folder, manifest["samples"]),
        name_orders=tuple(tuple(map(str, order)) for order in manifest.get("name_orders", ())),
        output_type=manifest.get("output_type"),
        traits=Traits(**manifest.get("traits", {})),
    )


def _read_model(folder: Path, entry: dict[str, Any], opener: Opener) -> Recipe:
    if entry["kind"] == "file":
        options = Model(None, **entry.get("options", {}))
        return with_options(Package(opener.open_file(inside(folder, entry["file"]))), options).recipe
    if entry["kind"] == "pickle":
        return parts.read_pickle(folder, entry, opener.trust)
    if (recipe := first_answer(kind.read(entry, folder, opener) for kind in opener.kinds)) is None:
        raise ConfigError(
            f"it holds a model of the unknown kind {entry['kind']!r}; upgrade zoo-spark-serving"
        )
    return recipe


def write_folder(package: Package, folder: Path, kinds: Sequence[ModelKind]) -> list[str]:
    """Makes the folder. Returns the reasons why opening it will need trust."""
    folder.mkdir(parents=True)
    with secrets_pickled() as secrets:
        content = _write_parts(package, folder, kinds)
    parts.refuse_plain_secrets(content["model"].get("options"), "zs.Model")
    content |= {"secrets": sorted(secrets)} if secrets else {}
    write_manifest(folder, content, libraries_of((package.recipe, package.preprocess, package.postprocess)))
    entries = [content["model"], content["format"], *content["preprocess"], *content["postprocess"]]
    return [entry["reason"] for entry in entries if isinstance(entry, dict) and "reason" in entry]


def _write_parts(package: Package, folder: Path, kinds: Sequence[ModelKind]) -> dict[str, Any]:
    return {
        # A digest is not carried over like a name: it would outlive a change to what it stands for.
        "version": None if is_digest(package.version) else package.version,
        "inputs": {name: parts.spec_to_json(spec) for name, spec in (package.inputs or {}).items()} or None,
        "format": parts.write_part(folder, "format", package.format),
        "preprocess": parts.write_steps(folder, "preprocess", package.preprocess),
        "postprocess": parts.write_steps(folder, "postprocess", package.postprocess),
        "model": first_answer(kind.save(package, folder) for kind in kinds)
        or parts.write_pickle(folder, "model", package.recipe, "the model is Python code"),
        "samples": parts.write_samples(folder, package.samples),
        **({"name_orders": package.name_orders} if package.name_orders else {}),
        **({"output_type": package.output_type} if package.output_type else {}),
        **({"traits": vars(package.traits)} if package.traits != Traits() else {}),
    }


def save_folder(package: Package, path: str, overwrite: bool, opener: Opener) -> None:
    """Readers see the old folder, no folder or the whole new one."""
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
        warnings.warn(f"{shown} will need trust=True to load: {'; '.join(reasons)}", stacklevel=3)


def _check_replaceable(shown: str, overwrite: bool, old: Location) -> None:
    """Only an empty folder may go unasked, and only a saved model if asked."""
    if (names := old.names()) and MANIFEST not in names:
        raise ConfigError(
            f"{shown} exists and is not a saved model, so it is left alone; choose another path"
        )
    if names and not overwrite:
        raise ConfigError(f"{shown} already holds a model; choose another path, or pass overwrite=True")
