"""``zs.Split`` and ``zs.PerKey``: models that send each row to one of their members, by the value of a key column."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import xxhash

from ..core.columns.table import Table, TableSpec, with_fitted_types
from ..core.errors import ConfigError, InputError, ModelError, concerning, reraised
from ..core.tensors import SparseTensor, Tensor
from ..models.base import Answer, Placement
from ..models.files import MANIFEST
from ..models.loaded import Batch, LoadedModel
from ..scoring.cache import Cache
from ..storage.remote import explained, location_of
from .answers import gather, named, output_difference, require_agreement, take
from .base import Composed
from .member import Member, Sealed, Stored, by_name, checked_weights, label, open_member, open_members, opener
from .running import LoadedMember
from .signature import check_name_orders, shared_info, with_routing

# A Split hashes keys into this many buckets, with the seed of Spark's xxhash64. Changing either number would move
# users between the arms of running experiments.
_BUCKETS = 1_000_000
_SPARK_SEED = 42

_TABLE_SUFFIXES = (".joblib", ".pkl", ".skops", ".ubj", ".bst", ".cbm", ".json")
"""The files of table models. Beside any other kind of model, such a file is likelier to hold labels or settings."""
_NOT_MODELS = (".onnx.data", ".md", ".txt")


class Split(Composed):
    """A model that sends each row to one of several, and names it in ``model_version``.

    Members get consecutive shares of the buckets ``pmod(xxhash64(salt, cast(key as string)), 1000000)``.

    Args:
        members: A list or dict of anything that ``Scorer`` takes, or of Scorers.
        weights: The members' shares. By default they are equal.
        key: The column to hash. With None, the model's inputs are hashed.
        salt: Give each experiment its own, or the same keys land in the first arm of all of them.
        trust: Let the members' files run code.

    Raising the last member's share moves nobody out of it. A null key is that row's error. Nested routers give a
    path such as ``eu/canary`` as the version.
    """

    def __init__(
        self,
        members: Sequence[Any] | Mapping[str, Any],
        weights: Sequence[float] | Mapping[str, float] | None = None,
        *,
        key: str | None,
        salt: str = "",
        trust: bool = False,
    ) -> None:
        if not isinstance(salt, str):
            raise ConfigError(f"Split: salt must be a string, got {salt!r}")
        self._key, self._salt = None if key is None else _checked_key(key, "Split"), salt
        self._members = opened = open_members(members, "Split", trust)
        self._weights = checked_weights(weights, opened, "Split")
        super().__init__(with_routing(shared_info(opened), opened, key), opened)
        if (key, salt) in self._splits:
            raise ConfigError(
                f"Split: a member also splits on key={key!r} with salt={salt!r}, so it would see only part of the "
                "buckets and its shares would be off; give one of them another salt"
            )
        self._splits.append((key, salt))

    def settings(self) -> dict[str, Any]:
        return {"key": self._key, "weights": self._weights, "salt": self._salt}

    def _predict(self, members: list[LoadedMember], batch: Batch) -> Answer:
        if batch.is_dry_run:
            return _try_every_member(members, batch)
        ends = np.round(np.cumsum(self._weights) / sum(self._weights) * _BUCKETS)
        chosen = np.searchsorted(ends, _buckets(self._keys(batch), self._salt), side="right")
        shares = ((member, np.flatnonzero(chosen == index)) for index, member in enumerate(members))
        return _routed(shares, batch)

    def _keys(self, batch: Batch) -> Iterable[bytes]:
        if self._key is None:
            contents = (_contents(tensor, self._info.table) for tensor in batch.tensors.values())
            return (b"".join(parts) for parts in zip(*contents, strict=True))
        keys = batch.keys[self._key].tolist()
        if None in keys:
            raise InputError(f"expected a key to split on in column {self._key!r}, got null")
        return map(str.encode, keys)


class PerKey(Composed):
    """A model that scores each row with the member that one of its columns names.

    Args:
        members: A dict, or a folder with a model folder or file for each key.
        key: The column. An unknown key is that row's error.
        max_loaded: A worker loads a member when it first needs it, and keeps at most this many.
        trust: Let the members' files run code.

    Members that are given as paths must be where the workers can read them. The folder is listed once, so build the
    model again to take on new keys. All members must take the same inputs and give the same type, but their outputs
    may differ in size. A member that cannot be opened fails the job when its key first comes. On a cluster with
    GPUs, pass ``device="cpu"`` to the Scorer if the members do not use one.
    """

    def __init__(
        self,
        members: Mapping[Any, Any] | str | os.PathLike[str],
        *,
        key: str,
        max_loaded: int = 8,
        trust: bool = False,
    ) -> None:
        if type(max_loaded) is not int or max_loaded < 1:
            raise ConfigError(f"PerKey: max_loaded must be at least 1, got {max_loaded!r}")
        self._key, self._max_loaded = _checked_key(key, "PerKey"), max_loaded
        if isinstance(members, str | os.PathLike):
            members = _models_in(os.fspath(members).rstrip("/"))
        # A row's key is only looked up in this dict, so its text never becomes part of a path.
        self._members: dict[str, Sealed | Stored] = {}
        for name, model in by_name(members, "PerKey").items():
            if isinstance(model, str | os.PathLike):
                self._members[name] = Stored.at(name, model, trust)
            else:
                self._members[name] = Sealed(open_member(name, model, trust))
        # Of the members in files, the driver opens at most the first, to learn the signature.
        first = next(iter(self._members))
        with concerning(label(first)):
            known = [
                each.open()
                for name, each in self._members.items()
                if name == first or isinstance(each, Sealed)
            ]
        self._tried = [member.name for member in known[:max_loaded]]
        info = dataclasses.replace(shared_info(known), model_per_key=True)
        super().__init__(with_routing(info, known, key), known)

    def settings(self) -> dict[str, Any]:
        return {"key": self._key, "max_loaded": self._max_loaded}

    def load(self, placement: Placement) -> LoadedModel:
        cache = Cache(self._max_loaded, on_drop=lambda member: member.close())

        def member_for(key: str) -> LoadedMember:
            return cache.get(key, lambda: LoadedMember(self._open(key), placement))

        return self._loaded(member_for, cache.clear)

    def _held(self) -> dict[str, Sealed | Stored]:
        return self._members

    def _change_members(self, change: Callable[[Member], Member]) -> None:
        """Members that stay in their files are not changed, since only the workers open them."""
        self._members = {
            name: Sealed(change(each.open())) if isinstance(each, Sealed) else each
            for name, each in self._members.items()
        }

    def _open(self, key: str) -> Member:
        with reraised(ModelError, f"the model for {self._key} {key!r} could not be opened here"):
            member = self._members[key].open()
            if member.package.traits.costly and not self._traits.costly:
                raise ConfigError(
                    "it is costly and the first member is not; open it on the driver, with zs.Scorer(path)"
                )
            check_name_orders(member, dict.fromkeys(self._name_orders, "another member"))
            return member

    def _predict(self, member_for: Callable[[str], LoadedMember], batch: Batch) -> Answer:
        if batch.is_dry_run:  # Sizes are not compared, since each key may have its own number of classes.
            return _try_every_member(map(member_for, self._tried), batch, sizes=False)
        groups: dict[Any, list[int]] = {}
        for position, key in enumerate(batch.keys[self._key].tolist()):
            groups.setdefault(key, []).append(position)
        for key in groups.keys() - self._members.keys():
            shown = "null" if key is None else repr(key[:100])
            raise InputError(f"there is no model for {self._key} {shown}")
        # Each member is loaded only when its turn comes, since loading it may close the one before.
        return _routed(((member_for(key), np.array(rows)) for key, rows in groups.items()), batch)


def _routed(shares: Iterable[tuple[LoadedMember, np.ndarray]], batch: Batch) -> Answer:
    """Has each member score the instances at its positions in the batch."""
    parts = [(m.name, rows, named(m.name, m(batch[rows]), len(rows))) for m, rows in shares if len(rows)]
    return gather(parts)


def _try_every_member(members: Iterable[LoadedMember], batch: Batch, sizes: bool = True) -> Answer:
    """A router's dry run, in which every member scores the whole batch and their outputs must agree.

    It returns the first member's answer, widened to a type that can hold the other members' outputs too.
    """
    count = len(batch)
    answers = {member.name: named(member.name, member(batch), count) for member in members}
    require_agreement([(name, answer.outputs) for name, answer in answers.items()], True, sizes)
    first = next(iter(answers.values()))
    alike = [
        (name, np.arange(count) + at * count, answer)
        for at, (name, answer) in enumerate(answers.items())
        if not output_difference(answer.outputs, first.outputs)
    ]
    return take(gather(alike, is_dry_run=True), np.arange(count))


def _checked_key(key: Any, kind: str) -> str:
    if not isinstance(key, str) or not key:
        raise ConfigError(f"{kind}: key must be the name of a column, got {key!r}")
    return key


def _buckets(keys: Iterable[bytes], salt: str) -> np.ndarray:
    seed = xxhash.xxh64_intdigest(salt.encode(), _SPARK_SEED)
    hashes = np.fromiter((xxhash.xxh64_intdigest(key, seed) for key in keys), np.uint64)
    return hashes.view(np.int64) % _BUCKETS


def _contents(tensor: Tensor, spec: TableSpec | None) -> Iterator[bytes]:
    """Returns the bytes to hash for each instance of one input, for a ``Split`` that has no key column."""
    if isinstance(tensor, Table):  # The cast makes a number hash alike, whichever column type it came in.
        rows = with_fitted_types(tensor, spec or TableSpec()).arrow.to_pylist()
        return (ascii(list(row.values())).encode() for row in rows)
    if isinstance(tensor, SparseTensor):
        instances = (tensor[at : at + 1] for at in range(len(tensor)))
        return (instance.indices.tobytes() + instance.values.tobytes() for instance in instances)
    flat = tensor.reshape(len(tensor), tensor[:1].size)
    if tensor.dtype == object:
        return (ascii(instance).encode() for instance in flat.tolist())
    return (instance.tobytes() for instance in flat.astype(flat.dtype.newbyteorder("<"), copy=False))


def _models_in(folder: str) -> dict[str, str]:
    """Returns the path of each model in a folder, by its key."""
    entries, suffixes = _entries(folder), opener().suffixes
    if MANIFEST in entries:
        raise ConfigError(
            f"PerKey: {folder} is one saved model; expected a folder that holds one for each key"
        )

    def models() -> list[str]:
        visible = sorted(name for name in entries if not name.startswith((".", "_")))
        return [name for name in visible if entries[name] or name.lower().endswith(suffixes)]

    if all(name.lower().endswith(_TABLE_SUFFIXES) for name in models()):
        suffixes += _TABLE_SUFFIXES
    found: dict[str, str] = {}
    for name in models():
        key = PurePosixPath(name).stem if name.lower().endswith(suffixes) else name
        if key in found:
            raise ConfigError(f"PerKey: {folder} holds two models for the key {key!r}")
        found[key] = f"{folder}/{name}"
    if not found:
        raise ConfigError(f"PerKey: {folder} holds no model folders or files ({', '.join(suffixes)})")
    return found


def _entries(folder: str) -> dict[str, bool]:
    """Lists a folder, and says of each name whether it may be a subfolder. A remote listing does not tell."""
    with concerning("PerKey"), explained("list the folder of models", folder):
        if opener().is_remote(folder):
            return {name: not name.lower().endswith(_NOT_MODELS) for name in location_of(folder).names()}
        local = Path(folder.removeprefix("file:")).expanduser()
        return {path.name: path.is_dir() for path in local.iterdir()}
