"""Saves a module as a ``torch.export`` file, and checks that the file answers as the module does.

An export records one path through the module's code, so it can silently differ on other shapes or values. The file
is therefore read back and compared with the module on many batches. If any differs, the caller pickles the module.
"""

from __future__ import annotations

import contextlib
import io
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree

from ....checks.comparing import agree
from ....checks.probes import USUAL_SIZE, made_up, values_up_to
from ....core.columns.writing import to_arrow
from ....core.errors import ConfigError
from ....core.tensors import BYTES, STRING, SparseTensor, Specs, Tensors, show_shape
from ....processing.saving import is_built_in
from ....processing.steps import parts_of
from ...base import ModelInfo, Package, Placement, Predict, row_specs
from ...blame import suppress_refusals
from ...calling import caller, input_names_for
from ...samples import preprocessed
from .files import open_torch_file, quiet_torch
from .module import float_dtype_of, map_outputs
from .programs import shapes_on_other_paths

_Batch = dict[str, np.ndarray]
_Trial = tuple[_Batch, Any]
"""A batch with the module's answer, or with ``_REFUSED`` if the module raised."""
_REFUSED = object()
FreeAxes = dict[str, set[int]]
"""For each input, the axes whose size may vary from batch to batch."""

_SIZES = (USUAL_SIZE, 1, 2, 3, 7, 16, 65)
"""The sizes that the free axes of made-up instances are given."""
_LARGEST_PROBE = 2**22
"""A made-up input whose free axes would hold more elements than this is not tried."""
_EXTREME_FLOATS = (0, 64, 2**20, math.nan)
_EXTREME_INTEGERS = (9, 2**10, -9)  # They stay small, since a module may take one for the size of a tensor.
_TOLERANCE = 2e-5
"""An export runs the same kernels as the module, so it must come closer to it than another engine must."""


def export_verified(package: Package, path: Path) -> None:
    """Writes the file. Raises, with the reason, unless it loads without trust and matches the module everywhere."""
    specs = _exportable_specs(package)
    info, eager = package.recipe.describe(), package.recipe.load(Placement())

    def tried(batches: Iterable[_Batch]) -> list[_Trial]:
        return [(batch, _answer(eager, batch)) for batch in batches]

    usual = [*_with_uneven_axes(specs), *package.samples[:4], *_with_sizes(specs, _SIZES)]
    trials = tried(_batches(package, [*usual, *package.rows]))
    accepted = [batch for batch, answer in trials if answer is not _REFUSED]
    if not accepted:
        raise ConfigError("it refused every made-up input; pass example=")
    trials += tried(_batches(package, _with_extremes([*package.samples, *package.rows, *usual][0])))
    example, free = example_and_free_axes(accepted)
    for position, name in enumerate(() if package.preprocess else free):
        declared = specs.get(name) or list(specs.values())[position]
        free[name] |= {axis + 1 for axis, size in enumerate(declared.shape) if size is None}

    def attempt(from_one: bool) -> None:
        with quiet_export():
            module = Exportable(package.recipe.module, info)  # type: ignore[attr-defined]
            torch.export.save(program := export_program(module, example, free, from_one), path)
        beyond = _batches(package, _with_sizes(specs, _sizes_beyond(program)))
        branching = _on_other_paths(program, example, accepted if package.preprocess else [])
        _verify(path, [*trials, *tried([*beyond, *branching])])

    try:
        attempt(from_one=True)
    except Exception:  # Code such as squeeze() treats size 1 specially. Workers can pad a batch to 2 rows.
        attempt(from_one=False)


class Exportable(torch.nn.Module):
    """Takes one dict of inputs and returns only dicts and tuples, so its export loads without the user's classes."""

    def __init__(self, model: torch.nn.Module, info: ModelInfo) -> None:
        super().__init__()
        self.model = model
        self.call = caller(model.forward, info)

    def forward(self, inputs: dict[str, Any]) -> Any:
        return map_outputs(lambda tensor: tensor, self.call(self.model, inputs))


def example_and_free_axes(batches: Sequence[Mapping[str, Any]]) -> tuple[_Batch, FreeAxes]:
    """Picks the batch to export with, and the axes that vary.

    A batch with no axis of size 1 is preferred, since torch would treat such an axis as fixed.
    """
    example = max(batches, key=lambda batch: all(1 not in tensor.shape for tensor in batch.values()))
    spreads = {name: np.ptp([batch[name].shape for batch in batches], axis=0) for name in batches[0]}
    return dict(example), {name: {0, *np.flatnonzero(spread).tolist()} for name, spread in spreads.items()}


def export_program(module: Any, example: _Batch, free: FreeAxes, from_one: bool = True) -> Any:
    """Exports a module that takes one dict of inputs. Without ``from_one``, free axes are assumed to exceed 1."""
    from torch.fx.experimental import _config

    # The export gets zeros, since a program's file keeps its example, and that may be a row of a job.
    inputs = {name: torch.from_numpy(np.zeros(t.shape, t.dtype)) for name, t in example.items()}
    if float_dtype_of(module) == torch.bfloat16:
        inputs = {name: t.bfloat16() if t.is_floating_point() else t for name, t in inputs.items()}
    shapes = {name: dict.fromkeys(axes, torch.export.Dim.AUTO) for name, axes in free.items()}
    oblivious = {"backed_size_oblivious": from_one} if hasattr(_config, "backed_size_oblivious") else {}
    with _config.patch(oblivious), torch.no_grad():
        program = torch.export.export(module, (inputs,), dynamic_shapes=(shapes,), strict=False)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the author's paths and source lines.
    return program


@contextlib.contextmanager
def quiet_export() -> Iterator[None]:
    """Hides what the exporters log and print, such as a whole graph after a failure."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with quiet_torch(), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


def _exportable_specs(package: Package) -> Specs:
    if not (specs := row_specs(package)):
        raise ConfigError("its signature is unknown; pass example= or inputs=")
    if not all(map(is_built_in, parts_of(package.preprocess))):
        raise ConfigError("the shapes that its preprocess function gives are unknown")
    if package.preprocess is None and any(s.sparse or s.dtype in (STRING, BYTES) for s in specs.values()):
        raise ConfigError("it takes sparse tensors or strings")
    return specs


def _with_sizes(specs: Specs, sizes: Sequence[int]) -> Iterator[Tensors]:
    """Made-up instances in which every free axis has one of these sizes."""
    varies = any(None in spec.shape or spec.dtype == STRING for spec in specs.values())
    most_free_axes = max(spec.shape.count(None) for spec in specs.values())
    for size in sizes if varies else sizes[:2]:
        if size**most_free_axes <= _LARGEST_PROBE:
            yield made_up(specs, size, seed=size)


def _with_uneven_axes(specs: Specs) -> Iterator[Tensors]:
    """A wide instance, a tall one, and one with inputs of different lengths. They show which axes can differ."""
    yield made_up(specs, 23, step=14)
    yield made_up(specs, 41, step=-11)
    yield {name: made_up(specs, 5 + 4 * index)[name] for index, name in enumerate(specs)}


def _with_extremes(instance: Tensors) -> Iterator[Tensors]:
    """Yields copies of the instance in which one input has extreme values.

    Only one input changes at a time, since a module that refuses one input's values would show nothing of the rest.
    """
    for name, tensor in instance.items():
        if isinstance(tensor, np.ndarray) and tensor.dtype.kind in "fi":
            for size in _EXTREME_FLOATS if tensor.dtype.kind == "f" else _EXTREME_INTEGERS:
                values = values_up_to(abs(size), tensor)
                yield {**instance, name: np.asarray(-values if size < 0 else values)}


def _sizes_beyond(program: Any) -> list[int]:
    """The sizes just outside what the program accepts. The module must refuse them too."""
    ranges = program.range_constraints.values()
    sizes = {int(r.lower) - 1 for r in ranges if 2 < r.lower < 2**31}
    return sorted(sizes | {int(r.upper) + 1 for r in ranges if 0 < r.upper < 2**16})


def _on_other_paths(program: Any, example: _Batch, preprocessed: list[_Batch]) -> Iterator[_Batch]:
    """Yields batches that take the other branch of a test such as ``if x.shape[1] == 100`` than the export took.

    torch before 2.9 forgets such a test.
    Shapes that are smaller than any in the ``preprocessed`` batches are left out, since no row can have them.
    """
    least = [np.min([b[name].shape for b in preprocessed], axis=0) if preprocessed else 1 for name in example]
    for shapes in shapes_on_other_paths(program):
        if any(np.less(shape, low).any() for shape, low in zip(shapes, least, strict=True)):
            continue
        if sum(map(math.prod, shapes)) > max(4 * _LARGEST_PROBE, 8 * sum(t.size for t in example.values())):
            shown = ", ".join(map(show_shape, shapes))
            raise ConfigError(f"its code treats a batch of {shown} apart, which is too large to try")
        yield {name: np.resize(example[name], shape) for name, shape in zip(example, shapes, strict=True)}


def _batches(package: Package, instances: Iterable[Tensors]) -> list[_Batch]:
    """For each instance that ``preprocess`` accepts, a batch with two or three copies of what it gives."""
    info, batches = package.recipe.describe(), []

    def repeated(tensor: Any, count: int) -> np.ndarray:
        batch = np.stack([tensor.to_dense() if isinstance(tensor, SparseTensor) else tensor] * count)
        return batch.astype(info.float_dtype) if info.float_dtype and batch.dtype.kind == "f" else batch

    for index, instance in enumerate(instances):
        with suppress_refusals():
            tensors = preprocessed(package, instance)
            named = zip(input_names_for(list(tensors), info), tensors.values(), strict=True)
            batches.append({name: repeated(tensor, 2 + index % 2) for name, tensor in named})
    return batches


def _answer(predict: Predict, batch: _Batch) -> Any:
    with suppress_refusals():
        return predict({name: tensor.copy() for name, tensor in batch.items()})
    return _REFUSED


def _verify(path: Path, trials: list[_Trial]) -> None:
    saved = open_torch_file(path, trust=False)
    info = saved.describe()
    if info.min_batch > 2 or (info.max_batch or 4096) < 4096:
        raise ConfigError("its code depends on the batch size")
    if info.min_batch == 1:
        first = next(trial for trial in trials if trial[1] is not _REFUSED)
        trials = [*trials, _pytree.tree_map(lambda rows: rows[:1], first)]
    exported = saved.load(Placement())
    for batch, expected in trials:
        if problem := _disagreement(_answer(exported, batch), expected):
            shapes = ", ".join(show_shape(tensor.shape) for tensor in batch.values())
            raise ConfigError(f"the exported graph {problem.format(f'a batch of {shapes}')}")


def _disagreement(answer: Any, expected: Any) -> str | None:
    if answer is _REFUSED:
        return None if expected is _REFUSED else "refuses {}, which the module takes"
    if expected is _REFUSED:
        return "answers {}, which the module refuses"
    (got, structure), (wanted, wanted_structure) = map(_pytree.tree_flatten, (answer, expected))
    return (
        None
        if structure == wanted_structure and all(map(_is_close, got, wanted))
        else "answers {} differently"
    )


def _is_close(got: Any, wanted: Any) -> bool:
    got, wanted = np.asarray(got), np.asarray(wanted)
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return False
    return agree(to_arrow(wanted.reshape(1, -1), 1), to_arrow(got.reshape(1, -1), 1), _TOLERANCE)
