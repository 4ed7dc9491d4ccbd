"""What a package's rows hold, and its instances as they reach the model."""

from __future__ import annotations

import contextlib

import numpy as np

from ..checks.probes import made_up
from ..core.columns.table import TableSpec, table_in
from ..core.tensors import Specs, Tensors, as_batch_of_one
from ..processing.steps import run_preprocess
from .base import Package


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
    if info.later_columns is not None and not info.later_columns.columns:
        return None  # Nothing says that it takes a table.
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
