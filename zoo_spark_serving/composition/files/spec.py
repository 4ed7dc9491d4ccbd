"""Composed models as YAML or JSON: in a job file, or in a file of their own."""

from __future__ import annotations

import dataclasses
import functools
import os
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ...core.config import check_arguments, read_yaml, take_version
from ...core.errors import ConfigError, did_you_mean
from ...models.base import Package
from ...models.options import Model
from ...processing.saving import steps_from_spec
from .. import COMPOSITIONS
from ..member import Member, opener
from .seldon_graph import deployment_among, from_seldon, is_seldon

SPEC_VERSION = 1
_WHAT = "composed-model file"
_OPEN_FILES: ContextVar[tuple[Path, ...]] = ContextVar("_OPEN_FILES", default=())


def open_spec_file(path: Path, trust: bool) -> Package:
    if path.resolve() in _OPEN_FILES.get():
        raise ConfigError("it is a member of itself")
    token = _OPEN_FILES.set((*_OPEN_FILES.get(), path.resolve()))
    try:
        document = _read_document(path)
        if isinstance(document, dict):
            take_version(document, SPEC_VERSION, "it", f"{_WHAT}s")
        return from_spec(document, path.parent, trust)
    finally:
        _OPEN_FILES.reset(token)


def _read_document(path: Path) -> Any:
    documents = [each for each in read_yaml(path, _WHAT, exponents=False, several=True) if each is not None]
    return deployment_among(documents) if len(documents) > 1 else next(iter(documents), None)


def from_spec(spec: Any, base_dir: Path, trust: bool) -> Package:
    """``{Ensemble: {members: [...]}}`` and the like, or a Seldon graph. Relative paths start at ``base_dir``."""
    try:
        return opener(trust).open(_Builder(Path(base_dir), trust).composed(spec))
    except RecursionError:  # YAML's anchors can do this
        raise ConfigError("the composed model is a member of itself") from None


@dataclasses.dataclass(frozen=True)
class _Builder:
    base_dir: Path
    trust: bool

    def model(self, spec: Any) -> Any:
        if not isinstance(spec, str):
            return self.composed(spec)
        return spec if ":/" in spec or not spec else str(self.base_dir / os.path.expanduser(spec))

    def composed(self, spec: Any) -> Any:
        if is_seldon(spec):
            return self._seldon(spec)
        builders: dict[str, Any] = {
            name: functools.partial(kind, trust=self.trust) for name, kind in COMPOSITIONS.items()
        }
        builders |= {"Model": Model, "Scorer": self._with_steps, "Seldon": self._seldon}
        if not isinstance(spec, dict) or len(spec) != 1:
            got = f"the keys {list(spec)[:8]}" if isinstance(spec, dict) else type(spec).__name__
            raise ConfigError(
                f"expected a Seldon graph, or one of {', '.join(builders)} as the only key, got {got}"
            )
        ((kind, given),) = spec.items()
        if kind not in builders:
            raise ConfigError(f"{kind!r} is no kind of model; {did_you_mean(kind, builders)}")
        check_arguments(builders[kind], given, kind, barred=["trust"])  # A file cannot vouch for itself.
        readers = {
            "source": self.model,
            "members": self._members,
            "main": self.model,
            "shadow": self.model,
            "model": self.model,
        }
        return builders[kind](
            **given | {name: read(given[name]) for name, read in readers.items() if name in given}
        )

    def _members(self, members: Any) -> Any:
        if isinstance(members, dict):
            return {name: self.model(member) for name, member in members.items()}
        return (
            [self.model(member) for member in members] if isinstance(members, list) else self.model(members)
        )

    def _with_steps(self, model: Any, preprocess: Any = ..., postprocess: Any = ...) -> Package:
        given = {"preprocess": preprocess, "postprocess": postprocess}
        changes: dict[str, Any] = {
            stage: steps_from_spec(specs) for stage, specs in given.items() if specs is not ...
        }
        if "preprocess" in changes:  # what the model's rows held was up to its own step
            changes |= {"inputs": None, "samples": []}
        return dataclasses.replace(Member.open("model", model, self.trust).package, **changes)

    def _seldon(self, graph: Any, key: Any = None) -> Any:
        if isinstance(graph, str):
            path = Path(self.model(graph))
            return _Builder(path.parent, self.trust)._seldon(_read_document(path), key)
        return from_seldon(
            graph,
            key,
            lambda name, uri, method: (
                Member.open(name, Model(self.model(uri), method=method), self.trust).package
            ),
        )
