"""The members of a composed model, as the driver opens them and as they are sent to the workers.

A ``Member`` is open already. ``Sealed`` and ``Stored`` put off the work until a worker needs the member. All three
have a method ``open`` that returns the ``Member``.
"""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ..core.columns.table import TableSpec, table_in
from ..core.errors import ConfigError, concerning
from ..core.secret import Secret
from ..core.tensors import Specs
from ..core.tracebacks import warn
from ..models.base import ModelInfo, Package, row_specs, row_table
from ..models.files import MANIFEST, chunks_of, weights_beside
from ..models.opening import Opener, existing_path, fetch
from ..models.pickling import dumps, loads
from ..models.pickling.content import content_digest
from ..models.saved import is_saving, secrets_named_in
from ..planning.planner import Planner
from ..scoring.plan import Settings
from ..storage.remote import explained, location_of

_IGNORED_IN_A_MEMBER = {
    "_is_isolated": "timeout and isolate",
    "_has_an_engine": "engine, precision and tolerance",
}
"""Each key is a property of a Scorer that is true if the Scorer was given one of these arguments."""


def opener(trust: bool = False) -> Opener:
    """Returns an ``Opener`` that knows every kind of model, including composed ones."""
    from .kind import ALL_KINDS

    return Opener(ALL_KINDS, trust)


def label(name: str) -> str:
    return f"member {name!r}"


@dataclass(frozen=True)
class Member:
    """One model inside a composed model, with its own steps."""

    name: str
    package: Package
    info: ModelInfo

    @classmethod
    def of(cls, name: str, package: Package) -> Member:
        # A tokenizer pads texts. The planner turns that off if the padding would change this model's answers.
        if hasattr(package.preprocess, "without_padding"):
            package = Planner(package, Settings()).as_package(needs_signature=True)
        info = package.recipe.describe()
        if package.traits.costly and not (package.output_type or info.makes_own_calls):
            raise ConfigError("a costly function must declare the type of its answers, with output_type")
        return cls(name, package, info)

    def open(self) -> Member:
        return self

    def with_recipe(self, recipe: Any) -> Member:
        return replace(self, package=replace(self.package, recipe=recipe))

    @property
    def specs(self) -> Specs | None:
        """The tensors that the member takes before its own ``preprocess``, if it declares them."""
        specs = row_specs(self.package)
        return self.info.inputs if table_in(specs) else specs

    @property
    def table(self) -> TableSpec | None:
        return row_table(self.package)

    @property
    def gives_labels(self) -> bool:
        return self.info.gives_labels and self.package.postprocess is None

    def score_classes(self) -> list[Any]:
        return (
            getattr(self.package.recipe, "score_classes", list)() if self.package.postprocess is None else []
        )

    @property
    def row_info(self) -> ModelInfo:
        """The inputs that a row must bring: the declared ``specs``, or else the model's parameters."""
        if specs := self.specs:
            floats = [spec.dtype for spec in specs.values() if spec.dtype.startswith("float")]
            return ModelInfo(specs, tuple(specs), len(specs), max(floats, default=None))
        return ModelInfo() if self.package.preprocess else self.info


class Sealed:
    """A member in memory that is pickled by itself, and reaches the worker as an ``_Arrived``.

    The worker unpickles it only in ``open``. So a member that no row needs costs no time, and cannot fail the job.
    """

    def __init__(self, member: Member) -> None:
        self._member = member

    def open(self) -> Member:
        return self._member

    def _version_parts(self) -> dict[str, Any]:
        return {"member": self._member}

    def __reduce__(self) -> tuple[Any, ...]:
        buffers: list[pickle.PickleBuffer] = []
        data = dumps(self._member, label(self._member.name), buffers)
        return _Arrived, (data, [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers])


@dataclass(frozen=True)
class _Arrived:
    """A ``Sealed`` member as it comes out of a pickle: still as the bytes of its own pickle."""

    data: bytes
    buffers: list[np.ndarray]

    def open(self) -> Member:
        return loads(self.data, self.buffers)

    def _version_parts(self) -> dict[str, Any]:
        """Returns what ``model_version`` hashes: the member, or its pickled bytes if it cannot be unpickled here.

        Such a member must fail only when a row needs it.
        """
        with contextlib.suppress(Exception):
            return {"member": self.open()}
        return vars(self)


@dataclass(frozen=True)
class Stored:
    """A member that stays in its files. Each worker reads it from ``location`` when a row needs it."""

    name: str
    location: str
    trust: bool
    stamp: str
    """A digest of the member's files, or its pinned URI. It stands for the member in ``model_version``."""
    secrets: tuple[Secret, ...] = ()
    """The Secrets that a saved folder uses. The driver must send their values, though it never opens the folder."""

    @classmethod
    def at(cls, name: str, location: str | os.PathLike[str], trust: bool) -> Stored:
        text, models = os.fspath(location), opener(trust)
        with concerning(label(name)):
            if kind := models.kind_of_uri(text):
                pinned = kind.pinned_uri(text)  # An alias could move between two workers' loads.
                return cls(name, pinned or text, trust, pinned or content_digest(models.open(text)))
            if not models.is_remote(text):
                with concerning(f"cannot open the model {text}"):
                    path = existing_path(text).absolute()
                return cls._of_files(name, str(path), trust, path)
            with explained("read", text):
                manifest = f"{text.rstrip('/')}/{MANIFEST}"
                is_saved = MANIFEST in location_of(text).names()
            with _fetched(manifest if is_saved else text) as copy:
                return cls._of_files(name, text, trust, copy)

    @classmethod
    def _of_files(cls, name: str, location: str, trust: bool, path: Path) -> Stored:
        """Makes the ``Stored`` for ``location``, with a stamp that is hashed from the local files at ``path``.

        For a saved folder only the manifest is hashed, since the manifest has a digest of every other file.
        """
        path = path / MANIFEST if (path / MANIFEST).is_file() else path
        with explained("read", location, OSError):
            secrets = secrets_named_in(path) if trust and path.name == MANIFEST else ()
            return cls(name, location, trust, _digest_of_files(path), tuple(map(Secret, secrets)))

    def open(self) -> Member:
        models = opener(self.trust)
        if not models.is_remote(self.location):
            return Member.of(self.name, models.open(self.location))
        with _fetched(self.location) as copy:
            return Member.of(self.name, models.open(copy))

    def _version_parts(self) -> dict[str, Any]:
        return {"stamp": self.stamp}

    def __reduce__(self) -> tuple[Any, ...]:
        # A saved folder may outlive this member's files, so a pickle that goes into one holds the member itself.
        if is_saving():
            return Sealed(self.open()).__reduce__()
        return Stored, (self.name, self.location, self.trust, self.stamp, self.secrets)


@contextlib.contextmanager
def _fetched(uri: str) -> Iterator[Path]:
    copy = fetch(uri)
    try:
        yield copy
    finally:  # A worker may fetch thousands of members, so each copy is deleted now and not at exit.
        shutil.rmtree(copy.parent, ignore_errors=True)


def _digest_of_files(path: Path) -> str:
    if path.is_dir():
        files = {
            file.relative_to(path).as_posix(): file
            for file in sorted(path.rglob("*"))
            if not file.name.startswith(".") and file.suffix != ".pyc"
        }
    else:
        weights = weights_beside(path)
        files = {"model": path} | ({"weights": path.with_name(weights)} if weights else {})
    digest = xxhash.xxh3_128()
    for name, file in files.items():
        if file.is_file():
            digest.update(ascii((name, file.stat().st_size)).encode())
            for chunk in chunks_of(file):
                digest.update(chunk)
    return digest.hexdigest()


def open_member(name: str, model: Any, trust: bool) -> Member:
    for was_given, arguments in _IGNORED_IN_A_MEMBER.items():
        if getattr(model, was_given, False):
            advice = f"{arguments} have no effect on a member; give them to the outer Scorer"
            warn(f"{label(name)}: {advice}")
    with concerning(label(name)):
        return Member.of(name, opener(trust).open(model))


def open_members(members: Any, kind: str, trust: bool) -> list[Member]:
    return [open_member(name, model, trust) for name, model in by_name(members, kind).items()]


def by_name(members: Any, kind: str) -> dict[str, Any]:
    """Returns the members as a dict, with their names checked. Members in a list are called "0", "1" and so on.

    ``kind`` is the name of the composed model's class, such as "Ensemble". Each error begins with it.
    """
    if isinstance(members, list | tuple):
        members = dict(enumerate(members))
    if not isinstance(members, Mapping):
        raise ConfigError(f"{kind} takes a list or dict of models, got {type(members).__name__}")
    if not members:
        raise ConfigError(f"{kind} needs at least one member, got none")
    for name in members:
        if isinstance(name, bool) or not isinstance(name, str | Integral):
            raise ConfigError(
                f"{kind}: a member's name must be a string or an integer, got {name!r}; in YAML, quote it"
            )
    named = {str(name): model for name, model in members.items()}
    if len(named) != len(members):
        raise ConfigError(f"{kind}: two members have the same name as text, in {list(members)}")
    return named


def checked_weights(weights: Any, members: Sequence[Member], kind: str) -> list[float]:
    """Returns one weight for each member, in the members' order."""
    names = [member.name for member in members]
    listed = [1.0] * len(names) if weights is None else weights
    if isinstance(weights, Mapping):
        named = {str(name): weight for name, weight in weights.items()}
        listed = [named[name] for name in names] if set(named) == set(names) else None
    if not isinstance(listed, list | tuple | np.ndarray) or len(listed) != len(names):
        raise ConfigError(f"{kind}: expected a weight for each of {names}, got {weights!r}")
    are_numbers = all(isinstance(weight, Real) and 0 <= float(weight) < math.inf for weight in listed)
    if not (are_numbers and any(listed)):
        raise ConfigError(f"{kind}: weights must be numbers, none negative and not all 0, got {weights!r}")
    return [float(weight) for weight in listed]
