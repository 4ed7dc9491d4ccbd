"""Guessing a signature from sample rows, for a model that declares none. Every guess is then run."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from ..checks.comparing import agree
from ..codecs.base import Request
from ..core.errors import DecodeError, InputError
from ..core.tensors import BYTES, STRING, Limits, SparseTensor, Specs, Tensor, Tensors, TensorSpec, dtype_of
from ..models.base import ModelInfo
from ..models.calling import input_names_for
from ..models.outages import suppress_refusals
from ..reading.blocks import MEMORY_BUDGET
from ..reading.casts import cast_tensor
from ..scoring.dry_run import DryRun
from ..scoring.plan import Signature
from .samples import readings

_FAMILIES_TRIED = 4
_ROWS_TRIED = 8
_NARROW_INTEGERS = {"int8", "int16", "int32", "uint8", "uint16", "uint32"}
_DTYPE_COMBINATIONS = 32
_VALUES_SEEN = 2**20


def guesses(
    requests: Sequence[Request], info: ModelInfo, many: bool, limits: Limits, problems: list[str]
) -> Iterator[tuple[Specs, Tensors]]:
    """Signatures, each with an instance that fits it. The commonest kind of row comes first."""
    for request in _worth_trying(requests):
        for instance in readings(request, many):
            try:
                names = input_names_for(list(instance), info)
                dense = [_dense(tensor, name, limits) for name, tensor in instance.items()]
            except (InputError, DecodeError) as error:
                problems.append(str(error))
                continue
            choices = [_dtypes_for(name, request, requests, info) for name in instance]
            for tensors in _shapings(dense):
                yield from _typed(names, tensors, choices)


def with_free_axes(
    signature: Signature, instance: Tensors, run: DryRun, seen: Sequence[Request]
) -> Signature:
    """Free each axis on which the model also takes another size."""
    specs = signature.inputs
    axes = {(name, axis): size for name, spec in specs.items() for axis, size in enumerate(spec.shape)}
    seen_sizes = Counter(size for request in seen for t in request.instances[0].values() for size in t.shape)

    def accepts(changed: list[tuple[str, int]], size: int) -> bool:
        resized = dict(instance)
        for name, axis in changed:
            tensor = np.asarray(resized[name])
            if tensor.nbytes * size > max(MEMORY_BUDGET, tensor.nbytes) * max(tensor.shape[axis + 1], 1):
                return False
            resized[name] = tensor.take(np.arange(size), axis + 1, mode="wrap") if tensor.size else tensor
        with suppress_refusals():
            return bool(run.score(specs, resized, signature.min_batch).type == signature.prediction)
        return False

    free: set[tuple[str, int]] = set()
    for axis, size in axes.items():
        assert size is not None
        # Axes of one size may have to change together: token ids and their mask, or a square's sides.
        tied = [other for other, other_size in axes.items() if other_size == size]
        # Size 1 proves nothing, since it broadcasts against anything.
        others = [size + 1, size - 1, size * 2, size // 2, *(n for n, _ in seen_sizes.most_common(4))]
        sizes = [n for n in dict.fromkeys(others) if n > 1 and n != size]
        for changed in ([axis], tied) if len(tied) > 1 else ([axis],):
            if axis not in free and (not run.calls_the_model or any(accepts(changed, n) for n in sizes)):
                free.update(changed)
    loosened = {
        name: TensorSpec(
            spec.dtype, [None if (name, axis) in free else n for axis, n in enumerate(spec.shape)]
        )
        for name, spec in specs.items()
    }
    return dataclasses.replace(signature, inputs=loosened)


def wider_dtypes(signature: Signature, instance: Tensors, run: DryRun, is_example: bool) -> dict[str, str]:
    """For a model that computes in whatever dtype it is given: 100 as a uint8, squared, is 16.

    An example or a model's weights say something of the dtype, and the model may scale by it. There only
    integers are widened, and only if the instance's answer stays the same.
    """
    is_meant = is_example or bool(run.info.float_dtype and not run.steps.preprocess)
    narrow = _NARROW_INTEGERS if is_meant else _NARROW_INTEGERS | {"float16", "float32"}
    specs = signature.inputs
    wider = {
        name: "int64" if spec.dtype in _NARROW_INTEGERS else "float64"
        for name, spec in specs.items()
        if spec.dtype in narrow
    }
    if not wider or sum(math.prod(tensor.shape) for tensor in instance.values()) * 8 > MEMORY_BUDGET:
        return {} if is_meant else wider  # too large to try; at worst, such a row gets the model's error

    def answer(dtypes: dict[str, str]) -> pa.Array:
        cast = {
            name: cast_tensor(t, dtypes.get(name, specs[name].dtype), name)[0] for name, t in instance.items()
        }
        return run.score(specs, cast, signature.min_batch)

    with suppress_refusals():
        wide = answer(wider)
        if not is_meant or agree(wide, answer({}), 1e-6):
            return wider
    return {}


def _worth_trying(requests: Sequence[Request]) -> Iterator[Request]:
    """The commonest family of rows first, and within it a few of each shape and dtype, the commonest first."""
    families = _ranked(requests, lambda tensor, _: (tensor.ndim, tensor.dtype == object))
    for family in families[:_FAMILIES_TRIED]:
        kinds = _ranked(family, lambda tensor, untyped: (tensor.shape, untyped or tensor.dtype))[:_ROWS_TRIED]
        kinds.sort(
            key=lambda rows: any(0 in t.shape for t in rows[0].instances[0].values())
        )  # empty ones last
        # Spread out, in case the model refuses a row for its values.
        picks = [rows[:: -(-len(rows) // 4)] + rows[1:][-1:] for rows in kinds]
        yield from picks[0]
        turns = (row for turn in itertools.zip_longest(*picks[1:]) for row in turn if row is not None)
        yield from itertools.islice(turns, _ROWS_TRIED)


def _ranked(requests: Sequence[Request], trait: Callable[[Tensor, bool], Hashable]) -> list[list[Request]]:
    groups: dict[Hashable, list[Request]] = {}
    for request in requests:
        traits = ((name.casefold(), trait(t, request.untyped)) for name, t in request.instances[0].items())
        groups.setdefault(frozenset(traits), []).append(request)
    return sorted(groups.values(), key=len, reverse=True)


def _dense(tensor: Tensor, name: str, limits: Limits) -> np.ndarray:
    limits.check_shape(tensor.shape[1:], f"input {name!r}")
    return tensor.to_dense() if isinstance(tensor, SparseTensor) else tensor


def _shapings(tensors: list[np.ndarray]) -> Iterator[list[np.ndarray]]:
    yield tensors
    if any(tensor.ndim == 1 for tensor in tensors):  # a scalar may be meant as a vector of one
        yield [t[:, np.newaxis] if t.ndim == 1 and t.dtype != object else t for t in tensors]
        yield [t[:, np.newaxis] if t.ndim == 1 and t.dtype.kind == "f" else t for t in tensors]


def _dtypes_for(name: str, request: Request, requests: Sequence[Request], info: ModelInfo) -> list[str]:
    tensor = request.instances[0][name]
    own = dtype_of(tensor)
    if own in (STRING, BYTES):
        return [own]
    if tensor.dtype.kind == "f":
        order = [info.float_dtype or own, own, "int64", "float32", "float64"]
    elif request.untyped:  # JSON's [1, 2] may well be followed by [1.5, 2]
        order = [info.float_dtype or "float64", own, "float32", "float64"]
    else:
        order = [own, "int64", info.float_dtype or "float32", "float64"]
    numbers = _numbers_in(requests, name)
    return sorted(
        dict.fromkeys(order), key=lambda dtype: any(cast_tensor(t, dtype, name)[1] for t in numbers)
    )


def _numbers_in(requests: Sequence[Request], name: str) -> list[np.ndarray]:
    """All that the rows hold for one input, as a batch of one for each dtype."""
    by_dtype: dict[np.dtype, list[np.ndarray]] = {}
    for request in requests:
        if (tensor := request.instances[0].get(name)) is not None and tensor.dtype != object:
            values = tensor.values if isinstance(tensor, SparseTensor) else tensor
            by_dtype.setdefault(values.dtype, []).append(values.ravel()[:_VALUES_SEEN])
    return [np.concatenate(parts)[np.newaxis] for parts in by_dtype.values()]


def _typed(
    names: list[str], tensors: list[np.ndarray], choices: list[list[str]]
) -> Iterator[tuple[Specs, Tensors]]:
    as_they_come = tuple(
        dtype_of(t) if t.dtype.kind != "f" else c[0] for t, c in zip(tensors, choices, strict=True)
    )
    two_each = [list(dict.fromkeys([c[0], "int64" if "int64" in c else c[0]])) for c in choices]
    mixed = itertools.chain(
        [tuple(c[0] for c in choices), as_they_come],
        itertools.islice(itertools.product(*two_each), _DTYPE_COMBINATIONS),
        itertools.islice(itertools.product(*choices), _DTYPE_COMBINATIONS),
    )
    for dtypes in dict.fromkeys(mixed):
        cast = {
            name: cast_tensor(t, dtype, name) for name, t, dtype in zip(names, tensors, dtypes, strict=True)
        }
        if not any(refused for _, refused in cast.values()):
            specs = {name: TensorSpec(dtype_of(t), t.shape[1:]) for name, (t, _) in cast.items()}
            yield specs, {name: tensor for name, (tensor, _) in cast.items()}
