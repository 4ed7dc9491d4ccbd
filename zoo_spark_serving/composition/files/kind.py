"""Composed models as a kind of model. In a saved folder, each member is a saved folder under members/."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

from ...checks.probes import made_up
from ...core.columns.table import table_in
from ...core.errors import ConfigError, InputError, concerning
from ...core.tensors import Specs, Tensors, TensorSpec, dtype_of
from ...models.base import Package, Recipe
from ...models.opening import ModelKind, Opener
from ...models.samples import model_samples, preprocessed, row_specs
from ...models.saved.folder import open_folder, write_folder
from ...models.saved.parts import read_pickle, write_pickle
from ...planning.search import with_float_dtype
from ...processing.saving import is_built_in
from ...processing.steps import parts_of
from .. import COMPOSITIONS
from ..base import Composed
from ..member import Member, label, names_in, opener
from ..running import in_order


class ComposedKind(ModelKind):
    def open_path(self, path: Path, opener: Opener) -> Package | None:
        if path.suffix.lower() not in (".yaml", ".yml", ".json") or path.is_dir():
            return None
        from .spec import open_spec_file

        return open_spec_file(path, opener.trust)

    def save(self, package: Package, folder: Path) -> dict[str, Any] | None:
        return _write(package.recipe, package, folder) if isinstance(package.recipe, Composed) else None

    def read(self, entry: dict[str, Any], folder: Path, opener: Opener) -> Recipe | None:
        return _read(entry, folder, opener) if entry["kind"] == "composed" else None


def _write(model: Composed, package: Package, folder: Path) -> dict[str, Any]:
    """The manifest's ``model`` entry. Members' folders are numbered, since a name can be any text."""
    specs, settings, names, reasons = _specs_reaching(package), model.settings(), [], []
    samples = model_samples(package) if package.samples else []
    for index, member in enumerate(model.opened_members()):
        names.append(member.name)
        own = _with_signature(member, package, specs, samples)
        if found := write_folder(own, folder / "members" / str(index), opener().kinds):
            reasons.append(f"{label(member.name)}: {'; '.join(found)}")
    if callable(settings.get("combine")):
        reasons.append("combine is Python code")
        settings["combine"] = write_pickle(folder, "combine", settings["combine"], reasons[-1])
    as_list, told = getattr(model, "_as_list", False), {"reason": "; ".join(reasons[:4])} if reasons else {}
    entry = {"composition": type(model).__name__, "members": names, "as_list": as_list, "settings": settings}
    return {**entry, **told, "kind": "composed"}


def _read(entry: dict[str, Any], folder: Path, models: Opener) -> Composed:
    if (kind := COMPOSITIONS.get(entry["composition"])) is None:
        raise ConfigError(
            f"it holds the unknown kind of model {entry['composition']!r}; upgrade zoo-spark-serving"
        )
    members, settings = {}, dict(entry["settings"])
    for index, name in enumerate(entry["members"]):
        with concerning(label(name)):
            members[name] = open_folder(folder / "members" / str(index), models)
    if isinstance(settings.get("combine"), dict):
        settings["combine"] = read_pickle(folder, settings["combine"], models.trust)
    return kind.from_saved(list(members.values()) if entry["as_list"] else members, **settings)


def _specs_reaching(package: Package) -> Specs | None:
    """The inputs after ``preprocess``. A module needs them to be exported rather than pickled."""
    specs = row_specs(package)
    if package.preprocess is None or specs is None:
        return specs
    if not all(map(is_built_in, parts_of(package.preprocess))):
        return None
    try:
        probes = [
            preprocessed(package, made_up(specs, size, step=step))
            for size, step in ((32, 0), (7, 30), (65, -40))
        ]
    except Exception:
        return None
    return {name: _spec_of([probe[name] for probe in probes]) for name in probes[0]}


def _spec_of(tensors: list[Any]) -> TensorSpec:
    axes = zip(*(tensor.shape for tensor in tensors), strict=True)
    return TensorSpec(dtype_of(tensors[0]), [sizes[0] if len(set(sizes)) == 1 else None for sizes in axes])


def _with_signature(member: Member, whole: Package, specs: Specs | None, samples: list[Tensors]) -> Package:
    if table_in(specs) or member.table:  # It keeps its own columns.
        return member.package
    if member.specs or specs is None:
        return member.package
    info, shared = member.row_info, whole.recipe.describe()
    try:
        sources = in_order(dict(zip(names_in(list(specs), shared), specs, strict=True)), shared)
        own_names = dict(zip(names_in(list(sources), info), sources.values(), strict=True))
    except InputError:  # a shadow need not fit
        return member.package
    inputs = with_float_dtype({own: specs[name] for own, name in own_names.items()}, info.float_dtype)
    fitting = [sample for sample in samples if set(sample) == set(specs)]
    renamed = [{own: sample[name] for own, name in own_names.items()} for sample in fitting]
    return dataclasses.replace(member.package, inputs=inputs, samples=member.package.samples or renamed)
