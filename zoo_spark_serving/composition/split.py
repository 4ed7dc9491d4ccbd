"""A/B tests and canaries: each row goes to one model, by a hash of its key."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from ..core.columns.cells import with_fitted_types
from ..core.columns.table import Table, TableSpec
from ..core.errors import ConfigError, InputError
from ..core.tensors import SparseTensor, Tensor
from ..models.base import Answer
from ..models.loaded import Batch
from .answers import gather, named
from .base import OfOpenMembers, try_branches
from .member import checked_key, checked_weights, open_members
from .running import LoadedMember
from .signature import shared_info, with_routing

# Changing either would move users between the arms of running experiments.
_BUCKETS = 1_000_000
_SPARK_SEED = 42


class Split(OfOpenMembers):
    """A model that sends each row to one of several, and names it in ``model_version``.

    Members get consecutive shares of the buckets ``pmod(xxhash64(salt, cast(key as string)), 1000000)``.

    Args:
        members: A list or dict of anything that ``Scorer`` takes, or of Scorers.
        weights: The members' shares. By default they are equal.
        key: The column to hash. With None, the model's inputs are hashed.
        salt: Give each experiment its own, or the same keys land in the first arm of all of them.
        trust: Let the members' files run code.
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
        self._key, self._salt = None if key is None else checked_key(key, "Split"), salt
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
            return try_branches(members, batch)
        ends = np.round(np.cumsum(self._weights) / sum(self._weights) * _BUCKETS)
        chosen = np.searchsorted(ends, _buckets(self._keys(batch), self._salt), side="right")
        shares = ((member, np.flatnonzero(chosen == index)) for index, member in enumerate(members))
        return gather(
            [(m.name, rows, named(m.name, m(batch[rows]), len(rows))) for m, rows in shares if len(rows)]
        )

    def _keys(self, batch: Batch) -> Iterable[bytes]:
        if self._key is None:
            contents = (_contents(tensor, self._info.table) for tensor in batch.tensors.values())
            return (b"".join(parts) for parts in zip(*contents, strict=True))
        keys = batch.keys[self._key].tolist()
        if None in keys:
            raise InputError(f"expected a key to split on in column {self._key!r}, got null")
        return map(str.encode, keys)


def _buckets(keys: Iterable[bytes], salt: str) -> np.ndarray:
    seed = xxhash.xxh64_intdigest(salt.encode(), _SPARK_SEED)
    hashes = np.fromiter((xxhash.xxh64_intdigest(key, seed) for key in keys), np.uint64)
    return hashes.view(np.int64) % _BUCKETS


def _contents(tensor: Tensor, spec: TableSpec | None) -> Iterator[bytes]:
    if isinstance(tensor, Table):  # A number is hashed alike in whichever type it comes.
        rows = with_fitted_types(tensor, spec or TableSpec()).arrow.to_pylist()
        return (ascii(list(row.values())).encode() for row in rows)
    if isinstance(tensor, SparseTensor):
        instances = (tensor[at : at + 1] for at in range(len(tensor)))
        return (instance.indices.tobytes() + instance.values.tobytes() for instance in instances)
    flat = tensor.reshape(len(tensor), tensor[:1].size)
    if tensor.dtype == object:
        return (ascii(instance).encode() for instance in flat.tolist())
    return (instance.tobytes() for instance in flat.astype(flat.dtype.newbyteorder("<"), copy=False))
