"""Turns a module into a ``torch.export`` file, and proves that the file answers as the module does."""

from __future__ import annotations

import contextlib
import io
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree

from ....checks.comparing import agree
from ....checks.probes import USUAL_SIZE, made_up
from ....core.columns.writing import to_arrow
from ....core.errors import ConfigError
from ....core.tensors import BYTES, STRING, SparseTensor, Specs, Tensor, Tensors, show_shape
from ....processing.saving import is_built_in
from ....processing.steps import parts_of
from ...base import ModelInfo, Package, Placement, Predict
from ...binding import caller, input_names_for
from ...samples import preprocessed, row_specs
from .files import open_torch_file, quiet_torch
from .module import float_dtype_of, map_outputs
from .programs import shapes_off_the_path

_SIZES = (USUAL_SIZE, 1, 2, 3, 7, 16, 65)
_LARGEST_PROBE = 2**22  # elements
_EXTREME_FLOATS = (0, 64, 2**20, math.nan)
_EXTREME_INTEGERS = (9, 2**10, -9)  # Not more, since a module may take one as a size.
_Batch = dict[str, np.ndarray]
_Trial = tuple[_Batch, Any]
"""A batch with the module's answer, or with ``_REFUSED``."""
_REFUSED = object()


def export_verified(package: Package, path: Path) -> None:
    """Raises, with the reason, unless ``path`` then loads without trust and matches on every probe."""
    specs = _exportable_specs(package)
    info, eager = package.recipe.describe(), package.recipe.load(Placement())
    usual = [*_uneven(specs), *package.samples[:4], *_probes(specs, _SIZES)]
    trials = _trials(eager, _batches(package, [*usual, *package.rows]))
    batches = [batch for batch, answer in trials if answer is not _REFUSED]
    if not batches:
        raise ConfigError("it refused every made-up input; pass example=")
    trials += _trials(eager, _batches(package, list(_extremes([*package.samples, *package.rows, *usual][0]))))
    example = max(batches, key=lambda batch: all(1 not in tensor.shape for tensor in batch.values()))
    module, free = package.recipe.module, _free_axes(package, specs, batches)  # type: ignore[attr-defined]

    def attempt(from_one: bool) -> None:
        with quiet_torch(), contextlib.redirect_stderr(io.StringIO()):  # A failed export prints its graph.
            program = export_module(module, info, example, free, from_one)
            torch.export.save(program, path)
        beyond = _batches(package, list(_probes(specs, _beyond_ranges(program))))
        off_path = _off_the_path(program, example, batches if package.preprocess else [])
        _verify(path, [*trials, *_trials(eager, [*beyond, *off_path])])

    try:
        attempt(from_one=True)
    except Exception:  # Code such as squeeze() treats size 1 apart. The runtime can pad a batch to 2.
        attempt(from_one=False)


def _verify(path: Path, trials: list[_Trial]) -> None:
    saved = open_torch_file(path, trust=False)
    batch_range = saved.describe().min_batch, saved.describe().max_batch
    if batch_range[0] > 2 or (batch_range[1] or 4096) < 4096:
        raise ConfigError("its code depends on the batch size")
    exported = saved.load(Placement())
    for batch, expected in trials:
        _compare(exported, batch, expected)
    if batch_range[0] == 1:
        batch, expected = next(trial for trial in trials if trial[1] is not _REFUSED)
        _compare(exported, {name: tensor[:1] for name, tensor in batch.items()}, _first_row(expected))


class _Exportable(torch.nn.Module):
    """One dict in, and only plain containers out, which load without the user's classes."""

    def __init__(self, model: torch.nn.Module, info: ModelInfo) -> None:
        super().__init__()
        self.model = model
        self.call = caller(model.forward, info)

    def forward(self, inputs: dict[str, Any]) -> Any:
        return map_outputs(lambda tensor: tensor, self.call(self.model, inputs))


def _exportable_specs(package: Package) -> Specs:
    specs = row_specs(package)
    if not specs:
        raise ConfigError("its signature is unknown; pass example= or inputs=")
    if not all(map(is_built_in, parts_of(package.preprocess))):
        raise ConfigError("the shapes that its preprocess function gives are unknown")
    if package.preprocess is None and any(s.sparse or s.dtype in (STRING, BYTES) for s in specs.values()):
        raise ConfigError("it takes sparse tensors or strings")
    return specs


def _probes(specs: Specs, sizes: Sequence[int]) -> Iterator[Tensors]:
    varies = any(None in spec.shape or spec.dtype == STRING for spec in specs.values())
    for size in sizes if varies else sizes[:2]:
        elements = (
            np.prod([size if n is None else 1 for n in spec.shape], dtype=float) for spec in specs.values()
        )
        if max(elements) <= _LARGEST_PROBE:
            yield made_up(specs, size, seed=size)


def _uneven(specs: Specs) -> Iterator[Tensors]:
    """Wide, tall, and with inputs of different lengths. Equal sizes would hide that two axes can differ."""
    yield made_up(specs, 23, step=14)
    yield made_up(specs, 41, step=-11)
    yield {name: made_up(specs, 5 + 4 * index)[name] for index, name in enumerate(specs)}


def _extremes(instance: Tensors) -> Iterator[Tensors]:
    """One input at a time, since ids that are refused would hide the rest."""
    for name, tensor in instance.items():
        if isinstance(tensor, np.ndarray) and tensor.dtype.kind in "fi":
            for size in _EXTREME_FLOATS if tensor.dtype.kind == "f" else _EXTREME_INTEGERS:
                values = values_up_to(abs(size), tensor)
                yield {**instance, name: np.asarray(-values if size < 0 else values)}


def _off_the_path(program: Any, example: _Batch, preprocessed: list[_Batch]) -> Iterator[_Batch]:
    """A graph holds one side of ``if x.shape[1] == 100``, and before torch 2.9 it forgets the test.

    Leaves out shapes that are smaller than any which ``preprocess`` gave.
    """
    least = [np.min([b[name].shape for b in preprocessed], axis=0) if preprocessed else 1 for name in example]
    for shapes in shapes_off_the_path(program):
        if any(np.less(shape, low).any() for shape, low in zip(shapes, least, strict=True)):
            continue
        if sum(map(math.prod, shapes)) > max(4 * _LARGEST_PROBE, 8 * sum(t.size for t in example.values())):
            raise ConfigError(f"its code treats a batch of {_show(shapes)} apart, which is too large to try")
        yield {name: np.resize(example[name], shape) for name, shape in zip(example, shapes, strict=True)}


def _batches(package: Package, instances: list[Tensors]) -> Iterator[_Batch]:
    """Each instance that ``preprocess`` accepts, as a batch for the module."""
    info = package.recipe.describe()
    for index, instance in enumerate(instances):
        with contextlib.suppress(Exception):
            tensors = preprocessed(package, instance)
            names = input_names_for(list(tensors), info)
            yield {
                name: _as_batch(tensor, 2 + index % 2, info)
                for name, tensor in zip(names, tensors.values(), strict=True)
            }


def _trials(eager: Predict, batches: Iterable[_Batch]) -> list[_Trial]:
    return [(batch, _answer(eager, batch)) for batch in batches]


def _answer(predict: Predict, batch: _Batch) -> Any:
    try:
        return predict({name: tensor.copy() for name, tensor in batch.items()})
    except Exception:
        return _REFUSED


def _as_batch(tensor: Tensor, count: int, info: ModelInfo) -> np.ndarray:
    dense = tensor.to_dense() if isinstance(tensor, SparseTensor) else tensor
    batch = np.stack([dense] * count)
    return batch.astype(info.float_dtype) if info.float_dtype and batch.dtype.kind == "f" else batch


def _free_axes(package: Package, specs: Specs, batches: list[dict[str, np.ndarray]]) -> dict[str, set[int]]:
    free = {}
    for position, name in enumerate(batches[0]):
        shapes = np.array([batch[name].shape for batch in batches])
        free[name] = {0, *np.flatnonzero(np.ptp(shapes, axis=0)).tolist()}
        if package.preprocess is None:
            declared = specs.get(name) or list(specs.values())[position]
            free[name] |= {axis + 1 for axis, size in enumerate(declared.shape) if size is None}
    return free


def export_module(
    module: Any, info: ModelInfo, example: Mapping[str, Any], free: dict[str, set[int]], from_one: bool = True
) -> Any:
    """A program with one dict argument, ``inputs``. Without ``from_one``, free axes are taken to exceed 1."""
    return export_program(_Exportable(module, info), example, free, from_one)


def export_program(
    module: Any, example: Mapping[str, Any], free: dict[str, set[int]], from_one: bool = True
) -> Any:
    """The same, of a module that already takes one dict."""
    from torch.fx.experimental import _config

    # Zeros, since a program's file keeps its example, and that may be a row of a job.
    inputs = {name: torch.from_numpy(np.zeros(t.shape, t.dtype)) for name, t in example.items()}
    if float_dtype_of(module) == torch.bfloat16:
        inputs = {name: t.bfloat16() if t.is_floating_point() else t for name, t in inputs.items()}
    shapes = {name: dict.fromkeys(axes, torch.export.Dim.AUTO) for name, axes in free.items()}
    oblivious = {"backed_size_oblivious": from_one} if hasattr(_config, "backed_size_oblivious") else {}
    with _config.patch(oblivious), torch.no_grad():
        program = torch.export.export(module, (inputs,), dynamic_shapes=(shapes,), strict=False)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # The author's paths and source lines.
    return program


def values_up_to(size: float, like: np.ndarray) -> np.ndarray:
    """Random numbers with the shape and type of ``like``. Floats have either sign, and integers none."""
    random = np.random.default_rng(0)
    if like.dtype.kind == "f":
        largest = min(size, float(np.finfo(like.dtype).max))
        return np.asarray(random.uniform(-1, 1, like.shape) * largest, like.dtype)
    return random.integers(
        min(int(size), np.iinfo(like.dtype).max), size=like.shape, dtype=like.dtype, endpoint=True
    )


def _beyond_ranges(program: Any) -> list[int]:
    """The sizes just outside what the graph accepts. The module must refuse them too."""
    ranges = program.range_constraints.values()
    sizes = {int(r.lower) - 1 for r in ranges if 2 < r.lower < 2**31}
    return sorted(sizes | {int(r.upper) + 1 for r in ranges if 0 < r.upper < 2**16})


def _first_row(outputs: Any) -> Any:
    return _pytree.tree_map(lambda output: output[:1], outputs)


def _show(shapes: Iterable[tuple[int, ...]]) -> str:
    return ", ".join(map(show_shape, shapes))


def _compare(exported: Predict, batch: _Batch, expected: Any) -> None:
    shapes, answer = _show(tensor.shape for tensor in batch.values()), _answer(exported, batch)
    if answer is _REFUSED and expected is _REFUSED:
        return
    if answer is _REFUSED:
        raise ConfigError(f"the exported graph refuses a batch of {shapes}, which the module takes")
    if expected is _REFUSED:
        raise ConfigError(f"the exported graph answers a batch of {shapes}, which the module refuses")
    got, structure = _pytree.tree_flatten(answer)
    wanted, wanted_structure = _pytree.tree_flatten(expected)
    if structure != wanted_structure or not all(map(_close, got, wanted)):
        raise ConfigError(f"the exported graph answers a batch of {shapes} differently")


_EXPORT_ROUNDING = 2e-5
"""An export runs the module's own kernels, so it is held closer than another engine is."""


def _close(got: Any, wanted: Any) -> bool:
    got, wanted = np.asarray(got), np.asarray(wanted)
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return False
    return agree(to_arrow(wanted.reshape(1, -1), 1), to_arrow(got.reshape(1, -1), 1), _EXPORT_ROUNDING)
