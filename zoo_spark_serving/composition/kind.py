"""The ``ModelKind`` that opens and saves composed models.

``spec_files.py`` reads the YAML and JSON files. In a saved folder, each member is a saved folder under ``members/``.
"""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

from ..checks.probes import made_up
from ..core.columns.table import table_in
from ..core.errors import ConfigError, InputError, concerning
from ..core.tensors import Specs, Tensors, TensorSpec, dtype_of
from ..models.base import Package, Recipe, row_specs
from ..models.kinds import KINDS
from ..models.opening import ModelKind, Opener
from ..models.samples import model_samples, preprocessed
from ..models.saved import open_folder, read_pickle, write_folder, write_pickle
from ..planning.signature import with_float_dtype
from ..processing.saving import is_built_in
from ..processing.steps import parts_of
from . import COMPOSITIONS
from .base import Composed
from .member import Member, label, opener
from .signature import in_order, names_in


class ComposedKind(ModelKind):
    """A ``.yaml`` or ``.json`` file may describe a composed model, an endpoint, or a Seldon Core v1 graph.

    The same keys work under ``model:`` in a job file. They are the arguments of ``Ensemble``, ``Split``,
    ``PerKey``, ``Shadow``, ``Scorer``, ``Model`` and ``Endpoint``. Paths start at the file's folder. For example::

        version: 1
        Split:
          key: user
          weights: {old: 95, new: 5}
          members:
            old: models/old
            new: {Scorer: {model: models/new, postprocess: [Softmax]}}

    An endpoint's key is written as ``api_key: {Secret: LLM_KEY}``. A model's file could send your rows to any host,
    so it needs ``trust=True`` unless the endpoint is on this machine. A job file is your own, and needs none.

    Members:
        A row is decoded once. Each member keeps its own steps, and the outer Scorer's steps run around the whole.
        The device, engine, error policy and ``timeout`` are the outer Scorer's. Table models each get their own
        columns, and other members must take the same rows. Their outputs must agree in structure and shape. Key
        columns are read as text, so use strings or integers. A UDF takes them after the inputs. In a Kafka stream,
        the message's key is the column ``key``.

    Seldon graphs:
        - A ``MODEL`` with a ``modelUri`` becomes that model. ``SKLEARN_SERVER`` and ``XGBOOST_SERVER`` call the
          method that Seldon would.
        - ``AVERAGE_COMBINER`` becomes an ``Ensemble``.
        - ``RANDOM_ABTEST`` and several predictors become a ``Split``, and a predictor with ``shadow: true`` a
          ``Shadow``.

        Other nodes are refused. The arm is chosen by a hash of the inputs, so a retry gets the same answer. To
        split on a column, write ``Seldon: {graph: deployment.yaml, key: user}``. The arm is named in
        ``model_version``.
    """

    def open_path(self, path: Path, opener: Opener) -> Package | None:
        if path.suffix.lower() not in (".yaml", ".yml", ".json") or path.is_dir():
            return None
        from .spec_files import open_spec_file

        return open_spec_file(path, opener.trust)

    def save(self, package: Package, folder: Path) -> dict[str, Any] | None:
        if not isinstance(model := package.recipe, Composed):
            return None
        specs, settings, names, reasons = _specs_after_preprocess(package), model.settings(), [], []
        samples = model_samples(package) if package.samples else []
        # The members' folders are numbered, since a member's name can be any text.
        for index, member in enumerate(model.opened_members()):
            names.append(member.name)
            own = _with_signature(member, package, specs, samples)
            if found := write_folder(own, folder / "members" / str(index), opener().kinds):
                reasons.append(f"{label(member.name)}: {'; '.join(found)}")
        if callable(settings.get("combine")):
            reasons.append("combine is Python code")
            settings["combine"] = write_pickle(folder, "combine", settings["combine"], reasons[-1])
        return {
            "composition": type(model).__name__,
            "members": names,
            "as_list": getattr(model, "_as_list", False),
            "settings": settings,
            **({"reason": "; ".join(reasons[:4])} if reasons else {}),
            "kind": "composed",
        }

    def read(self, entry: dict[str, Any], folder: Path, opener: Opener) -> Recipe | None:
        if entry["kind"] != "composed":
            return None
        if (kind := COMPOSITIONS.get(entry["composition"])) is None:
            raise ConfigError(
                f"it holds the unknown kind of model {entry['composition']!r}; upgrade zoo-spark-serving"
            )
        members, settings = {}, dict(entry["settings"])
        for index, name in enumerate(entry["members"]):
            with concerning(label(name)):
                members[name] = open_folder(folder / "members" / str(index), opener)
        if isinstance(settings.get("combine"), dict):
            settings["combine"] = read_pickle(folder, settings["combine"], opener.trust)
        return kind.from_saved(list(members.values()) if entry["as_list"] else members, **settings)


def _specs_after_preprocess(package: Package) -> Specs | None:
    """Returns the specs of what reaches the members, if known. Without them a torch member cannot be exported."""
    specs = row_specs(package)
    if package.preprocess is None or specs is None:
        return specs
    if not all(map(is_built_in, parts_of(package.preprocess))):
        return None
    # Three inputs of different sizes show which axes of the result are fixed and which are free.
    sizes = (32, 0), (7, 30), (65, -40)
    try:
        probes = [preprocessed(package, made_up(specs, size, step=step)) for size, step in sizes]
    except Exception:  # A step, or the library behind it, may refuse a made-up input with any error.
        return None
    return {name: _spec_of([probe[name] for probe in probes]) for name in probes[0]}


def _spec_of(tensors: list[Any]) -> TensorSpec:
    axes = zip(*(tensor.shape for tensor in tensors), strict=True)
    return TensorSpec(dtype_of(tensors[0]), [sizes[0] if len(set(sizes)) == 1 else None for sizes in axes])


def _with_signature(member: Member, whole: Package, specs: Specs | None, samples: list[Tensors]) -> Package:
    """Gives a member that declares no inputs the ``specs`` and ``samples`` of the whole model, under its own names."""
    if specs is None or table_in(specs) or member.table or member.specs:
        return member.package
    info, shared = member.row_info, whole.recipe.describe()
    try:
        sources = in_order(dict(zip(names_in(list(specs), shared), specs, strict=True)), shared)
        own_names = dict(zip(names_in(list(sources), info), sources.values(), strict=True))
    except InputError:  # A shadow may take other inputs than the main model, and is saved all the same.
        return member.package
    inputs = with_float_dtype({own: specs[name] for own, name in own_names.items()}, info.float_dtype)
    fitting = [sample for sample in samples if set(sample) == set(specs)]
    renamed = [{own: sample[name] for own, name in own_names.items()} for sample in fitting]
    return dataclasses.replace(member.package, inputs=inputs, samples=member.package.samples or renamed)


ALL_KINDS = (*KINDS, ComposedKind())
