"""Sample inputs for a package's model, on which it is exported and tried when it is saved."""

from __future__ import annotations

import numpy as np

from ..checks.probes import made_up
from ..core.tensors import Tensors, as_batch_of_one
from ..processing.steps import run_preprocess
from .base import Package, row_specs
from .blame import suppress_refusals


def model_samples(package: Package) -> list[Tensors]:
    """The package's samples, or else a made-up one, after ``preprocess``. A sample that it refuses is left out."""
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
