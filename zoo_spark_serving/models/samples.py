"""What one row must hold for a package, and what such a row becomes after the package's ``preprocess``."""

from __future__ import annotations

import numpy as np

from ..checks.probes import made_up
from ..core.columns.table import TableSpec, table_in
from ..core.tensors import Specs, Tensors, as_batch_of_one
from ..processing.steps import run_preprocess
from .base import Package
from .outages import suppress_refusals


def row_specs(package: Package) -> Specs | None:
    """The tensors of one row, as the package declares them, or else as whatever gets the row first does."""
    if package.inputs or package.preprocess is None:
        return package.inputs or package.recipe.describe().inputs
    return getattr(package.preprocess, "inputs", None)


def row_table(package: Package, declared: Specs | None = None) -> TableSpec | None:
    """The columns that a row must have, or None if rows hold tensors. ``declared`` is the Scorer's ``inputs``."""
    if specs := declared or package.inputs or getattr(package.preprocess, "inputs", None):
        return table_in(specs)
    info = package.recipe.describe()
    if package.preprocess is None or info.table is None:
        return info.table
    if info.later_columns is not None and not info.later_columns.columns:
        return None  # The estimator records no columns at all, so it may as well take arrays.
    if getattr(package.recipe, "from_old_pickle", False):
        return None  # Early releases gave an MLflow model's step tensors, and could store it without a signature.
    return TableSpec(is_open=True)  # A step in front of a table model gets a DataFrame with any columns.


def model_samples(package: Package) -> list[Tensors]:
    """The package's samples, or else a made-up one, after ``preprocess``. Those that it refuses are left out."""
    specs = row_specs(package)
    samples = []
    for sample in package.samples or ([made_up(specs)] if specs else []):
        with suppress_refusals():
            samples.append(preprocessed(package, sample))
    return samples


def preprocessed(package: Package, instance: Tensors) -> Tensors:
    """Runs ``preprocess`` on one instance. Neither the instance nor the result has a batch axis."""
    if package.preprocess is None:
        return instance
    batch = as_batch_of_one({name: tensor.copy() for name, tensor in instance.items()})
    result = run_preprocess(package.preprocess, batch)
    if isinstance(result, list):
        return result[0]
    return {name: np.asarray(tensor)[0, ...] for name, tensor in result.items()}
