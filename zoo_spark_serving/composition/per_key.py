"""A model for each tenant, region or other key."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ..core.errors import ConfigError, InputError, ModelError, concerning, describe, reraised
from ..models.base import Answer, Placement
from ..models.files import MANIFEST
from ..models.loaded import Batch, LoadedModel
from ..scoring.cache import Cache
from ..storage.remote import location_of
from .answers import gather, named
from .base import Composed, try_branches
from .deferred import Sealed, Stored
from .member import Member, by_name, checked_key, is_location, label, opener
from .running import LoadedMember
from .signature import check_name_orders, shared_info, with_routing

_TABLE_SUFFIXES = (".joblib", ".pkl", ".skops", ".ubj", ".bst", ".cbm", ".json")
_NOT_MODELS = (".onnx.data", ".md", ".txt")


class PerKey(Composed):
    """A model that scores each row with the member that one of its columns names.

    Args:
        members: A dict, or a folder with a model folder or file for each key.
        key: The column. An unknown key is that row's error.
        max_loaded: A worker loads a member when it first needs it, and keeps at most this many.
        trust: Let the members' files run code.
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
        self._key, self._max_loaded = checked_key(key, "PerKey"), max_loaded
        # Rows only ever look keys up here, so their text never becomes part of a path.
        self._members: dict[str, Sealed | Stored] = {
            name: Stored.at(name, model, trust)
            if is_location(model)
            else Sealed(Member.open(name, model, trust))
            for name, model in by_name(_listed(members), "PerKey").items()
        }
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

    def load(self, placement: Placement) -> LoadedModel:
        cache = Cache(self._max_loaded, on_drop=lambda member: member.close())

        def member_for(key: str) -> LoadedMember:
            return cache.get(key, lambda: LoadedMember(self._open(key), placement))

        return self._loaded(functools.partial(self._predict, member_for), cache.clear)

    def __repr__(self) -> str:
        return self._shown(self._members)

    def opened_members(self) -> Iterator[Member]:
        for name, member in self._members.items():
            with concerning(label(name)):
                opened = member.open()
            yield opened

    def _in_memory(self) -> Iterator[Member]:
        return (member.open() for member in self._members.values() if isinstance(member, Sealed))

    def _change_members(self, change: Callable[[Member], Member]) -> None:
        """Those that stay in files are opened on the workers, and run there as they are."""
        self._members = {
            name: Sealed(change(each.open())) if isinstance(each, Sealed) else each
            for name, each in self._members.items()
        }

    def settings(self) -> dict[str, Any]:
        return {"key": self._key, "max_loaded": self._max_loaded}

    def _open(self, key: str) -> Member:
        with reraised(ModelError, f"the model for {self._key} {key!r} could not be opened here"):
            member = self._members[key].open()
            check_name_orders(member, dict.fromkeys(self._name_orders, "another member"))
            return member

    def _predict(self, member_for: Callable[[str], LoadedMember], batch: Batch) -> Answer:
        if batch.is_dry_run:  # Each key may have its own number of classes.
            return try_branches(map(member_for, self._tried), batch, sizes=False)
        groups: dict[str | None, list[int]] = {}
        for position, key in enumerate(batch.keys[self._key].tolist()):
            groups.setdefault(key, []).append(position)
        for key in groups.keys() - self._members.keys():
            raise InputError(
                f"there is no model for {self._key} {'null' if key is None else repr(key[:100])}"
            )
        shares = ((str(key), np.array(rows)) for key, rows in groups.items())
        return gather([(k, rows, named(k, member_for(k)(batch[rows]), len(rows))) for k, rows in shares])


def _listed(members: Any) -> Any:
    if not is_location(members):
        return members
    folder, suffixes = os.fspath(members).rstrip("/"), opener().suffixes
    entries = _entries(folder, suffixes)
    # Beside other models, a .pkl or .json file is likelier to hold labels.
    if all(entry.lower().endswith(_TABLE_SUFFIXES) or entry.startswith((".", "_")) for entry in entries):
        suffixes += _TABLE_SUFFIXES
        entries = _entries(folder, suffixes)
    if MANIFEST in entries:
        raise ConfigError(
            f"PerKey: {folder} is one saved model; expected a folder that holds one for each key"
        )
    found: dict[str, str] = {}
    for entry in sorted(entry for entry in entries if not entry.startswith((".", "_"))):
        key = PurePosixPath(entry).stem if entry.lower().endswith(suffixes) else entry
        if key in found:
            raise ConfigError(f"PerKey: {folder} holds two models for the key {key!r}")
        found[key] = f"{folder}/{entry}"
    if not found:
        raise ConfigError(f"PerKey: {folder} holds no model folders or files ({', '.join(suffixes)})")
    return found


def _entries(folder: str, suffixes: tuple[str, ...]) -> list[str]:
    try:
        if opener().is_remote(folder):
            # A store does not say which names are folders.
            return [name for name in location_of(folder).names() if not name.lower().endswith(_NOT_MODELS)]
        paths = list(Path(folder.removeprefix("file:")).expanduser().iterdir())
    except Exception as error:
        raise ConfigError(f"PerKey: cannot list the folder of models: {describe(error)[:300]}") from None
    return [p.name for p in paths if p.is_dir() or p.name.lower().endswith((*suffixes, MANIFEST))]
