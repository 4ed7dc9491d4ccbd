"""What the planner gives the layers above it. All of it is frozen."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ..checks.reference import Reference
from ..core.columns.table import TableSpec
from ..core.tensors import Specs, Tensors
from ..models.base import ModelInfo, Package, Placement, Recipe
from ..models.loaded import LoadedModel
from ..models.pickling import Pickled
from ..scoring.dry_run import DryRun
from ..scoring.plan import Plan, Steps
from ..scoring.settings import Settings


@dataclass(frozen=True)
class Setup:
    """What a Scorer was made of."""

    package: Package
    info: ModelInfo
    settings: Settings
    declared_inputs: Specs | None
    allowed_root: str | None
    table: TableSpec | None
    """For a model that takes a table."""
    inputs: Specs | None
    example: Any
    """This and ``inputs`` are the Scorer's arguments, as they were given."""
    overrides: tuple[str, ...]
    """The arguments that the package's own version does not stand for."""


@dataclass(frozen=True)
class Job:
    """A plan, with the code that carries it out."""

    plan: Plan
    steps: Steps
    recipe: Recipe
    pickled: Callable[[], Pickled]
    """The recipe as it is sent to the workers."""
    load: Callable[[Placement], LoadedModel]
    """The recipe in this process, loaded once for each placement."""
    dry_run: DryRun
    instance: Tensors
    """A batch of one that ``dry_run`` is known to score."""
    reference: Callable[[], Reference | None]
    """The rows and answers that a worker must reproduce."""

    @property
    def sample(self) -> Tensors | None:
        """The ``instance``, where a worker may score it to tell a bad row from a bad machine."""
        return None if self.plan.traits.costly else self.instance


@dataclass(frozen=True)
class Description:
    """What is known without looking at rows, as of the latest job."""

    inputs: Specs | None
    prediction: pa.DataType | None
    binding: tuple[str, ...]
    """How names that the model lacks met it."""
    engine: str
    version: str
