"""Made-up instances of a signature, and instances as they reach the model."""

from __future__ import annotations

import contextlib
import itertools

import numpy as np

from ..columns.table import TableSpec, table_in
from ..processing.steps import run_preprocess
from ..tensors import BYTES, STRING, SparseTensor, Specs, Tensor, Tensors, TensorSpec, as_batch_of_one
from .base import Package

_WORDS = ("a", "good", "small", "example", "of", "the", "text")
USUAL_SIZE = 32


def made_up(
    specs: Specs, size: int = USUAL_SIZE, seed: int = 0, step: int = 0, fill: int | None = None
) -> Tensors:
    """One instance, random unless ``fill`` is 0 or 1.

    Free axes have ``size`` entries, then ``step`` more each, and random texts have ``size`` words.
    """
    random, instance = np.random.default_rng(seed), {}
    for name, spec in specs.items():
        sizes = (max(size + step * free, 1) for free in itertools.count())
        shape = tuple(next(sizes) if n is None else n for n in spec.shape)
        instance[name] = _random(spec, shape, size, random) if fill is None else _filled(spec, shape, fill)
    return instance


def row_specs(package: Package) -> Specs | None:
    """What a row holds."""
    if package.inputs or package.preprocess is None:
        return package.inputs or package.recipe.describe().inputs
    return getattr(package.preprocess, "inputs", None)


def row_table(package: Package, declared: Specs | None = None) -> TableSpec | None:
    """The table that a row belongs to, or None where rows hold tensors."""
    if specs := declared or package.inputs or getattr(package.preprocess, "inputs", None):
        return table_in(specs)
    info = package.recipe.describe()
    if package.preprocess is None or info.table is None:
        return info.table
    # Such a step gets a DataFrame. One for an MLflow model gets tensors, as it always has.
    return None if getattr(package.recipe, "steps_get_tensors", False) else TableSpec(is_open=True)


def model_samples(package: Package) -> list[Tensors]:
    """The package's samples, or a made-up one, after ``preprocess``."""
    specs = row_specs(package)
    samples = []
    for sample in package.samples or ([made_up(specs)] if specs else []):
        with contextlib.suppress(Exception):  # The user's code may well refuse what we made up.
            samples.append(preprocessed(package, sample))
    return samples


def preprocessed(package: Package, instance: Tensors) -> Tensors:
    if package.preprocess is None:
        return instance
    batch = as_batch_of_one({name: tensor.copy() for name, tensor in instance.items()})
    result = run_preprocess(package.preprocess, batch)
    return (
        result[0] if isinstance(result, list) else {name: np.asarray(t)[0, ...] for name, t in result.items()}
    )


def _random(spec: TensorSpec, shape: tuple[int, ...], words: int, random: np.random.Generator) -> Tensor:
    if spec.dtype in (STRING, BYTES):
        return _texts(spec, shape, " ".join(random.choice(_WORDS, words)))
    if spec.dtype.startswith("float"):
        return np.asarray(random.standard_normal(shape)).astype(spec.dtype)
    # 0 and 1 are valid as ids, masks and flags alike.
    return np.asarray(random.integers(256 if spec.dtype == "uint8" else 2, size=shape)).astype(spec.dtype)


def _filled(spec: TensorSpec, shape: tuple[int, ...], fill: int) -> Tensor:
    if spec.sparse:
        return SparseTensor(np.zeros((len(shape), 1), np.int64), np.full(1, fill, spec.dtype), shape)
    if spec.dtype in (STRING, BYTES):
        return _texts(spec, shape, "an example" if fill else "1")
    return np.full(shape, fill, spec.dtype)


def _texts(spec: TensorSpec, shape: tuple[int, ...], text: str) -> np.ndarray:
    return np.full(shape, text if spec.dtype == STRING else text.encode(), object)
