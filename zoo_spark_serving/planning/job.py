"""The frozen values that a ``Planner`` gives to the code that runs jobs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ..checks.comparing import Reference
from ..core.columns.table import TableSpec
from ..core.tensors import Specs, Tensors
from ..models.base import ModelInfo, Package, Placement, Recipe
from ..models.loaded import LoadedModel
from ..models.pickling import Pickled
from ..scoring.dry_run import DryRun
from ..scoring.plan import Plan, Settings, Steps


@dataclass(frozen=True)
class Setup:
    """A Scorer's arguments, with what its model says about itself."""

    package: Package
    info: ModelInfo
    settings: Settings
    declared_inputs: Specs | None
    allowed_root: str | None
    table: TableSpec | None
    """The columns, if the model takes a table."""
    inputs: Specs | None
    example: Any
    """This and ``inputs`` are the Scorer's arguments, as they were given."""
    overrides: tuple[str, ...]
    """The names of the arguments that must go into ``model_version``, since the package's own version omits them."""


@dataclass(frozen=True)
class Job:
    """A plan, with the code that carries it out."""

    plan: Plan
    steps: Steps
    recipe: Recipe
    pickled: Callable[[], Pickled]
    """Gives the recipe as it is sent to the workers."""
    load: Callable[[Placement], LoadedModel]
    """Loads the recipe in this process, once for each placement."""
    dry_run: DryRun
    instance: Tensors
    """A batch of one that ``dry_run`` is known to score."""
    sample: Tensors | None
    """The ``instance``, which a worker scores to tell a bad row from a bad machine. None for a costly model."""
    reference: Callable[[], Reference | None]
    """Gives the rows and answers that a worker must reproduce."""


@dataclass(frozen=True)
class Description:
    """What ``repr(scorer)`` shows: all that is known after the latest job, without fetching more rows."""

    inputs: Specs | None
    prediction: pa.DataType | None
    binding: tuple[str, ...]
    """Lines that say how names that the model does not know are matched to its inputs."""
    engine: str
    version: str
