"""What an engine must do: convert a model, and show on trial batches that the result answers as the model does."""

from __future__ import annotations

import functools
import platform
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from ..core.tensors import Tensors
from ..models.base import KeptChoice, Predict, Recipe


@dataclass
class Trials:
    """The batches on which the driver tries an engine. They have already been through ``preprocess``."""

    eager: Predict
    """The model in eager torch, whose answers count as right."""
    usual_rows: int
    """About how many rows a worker's batch will have."""
    made_up: list[Tensors] = field(default_factory=list)
    """Made-up batches of several sizes and shapes."""
    own: list[Tensors] = field(default_factory=list)
    """One batch for each of a few of the job's rows."""
    sample: list[Tensors] = field(default_factory=list)
    """More of the job's rows, in small batches. Only a job with ``tolerance=`` has them."""
    refused: list[Tensors] = field(default_factory=list)
    """The batches on which eager torch raised. They are in none of the lists above."""
    answers: dict[int, Any] = field(default_factory=dict)
    """What eager torch answered, by the ``id`` of the batch."""
    exported: Any = None
    """The ONNX graph, kept so that each engine and precision does not export the model again."""

    def accept(self, batch: Tensors) -> bool:
        """Runs eager torch on a new batch, and notes its answer or its refusal. Returns whether it answered."""
        try:
            self.answers[id(batch)] = self.eager(copied(batch))
        except Exception:  # The user's model may raise anything.
            self.refused.append(batch)
        return id(batch) in self.answers


@dataclass(frozen=True)
class Choice:
    """The recipe that the workers will load, with the words that ``repr(scorer)`` shows about it."""

    recipe: Recipe
    report: str
    speed: float = 1.0
    """A multiple of the speed of eager torch, if the engine was timed."""
    is_notable: bool = False
    """Whether to log the report as a warning, because it tells of a fallback or of less exact answers."""
    wants_rows: bool = False
    """There were too few rows to use the tolerance, so the planner should choose again when it has more."""
    kept: KeptChoice | None = None
    """What a saved folder keeps of a choice that a ``tolerance`` has made."""


@dataclass(frozen=True)
class Verified:
    """A converted model that has passed its engine's comparison with eager torch."""

    recipe: Recipe
    measured: str
    """How far its answers were from those of eager torch, in words."""
    alone: Predict
    """The engine without any fallback to torch, on one thread, as in a Spark task."""
    batch: Tensors = field(default_factory=dict)
    """A batch that ``alone`` answers, on which ``engine="auto"`` times it."""
    takes_most_rows: bool = True
    """False if the engine would leave most of the job's rows to torch."""


class Engine(Protocol):
    """A way to run a model other than eager torch. Both methods raise, with the reason, if it cannot run the model."""

    name: str
    """The value of ``engine=`` that asks for it."""
    title: str
    """Its name in messages."""
    precisions: tuple[str | None, ...]
    """The values of ``precision=`` that it serves. If None is among them, ``engine="auto"`` tries it."""

    def convert(self, recipe: Recipe, trials: Trials, precision: str | None, cpu_only: bool) -> Any:
        """Returns the model in this engine's form, for ``verify`` to check.

        ``cpu_only`` means that the engine is chosen for its speed on a CPU, so a GPU should run the original model.
        """

    def verify(self, converted: Any, trials: Trials, precision: str | None) -> Verified: ...


def rows_in(batch: Tensors) -> int:
    return len(next(iter(batch.values())))


def copied(batch: Tensors) -> Tensors:
    """A model may change its inputs, so a batch that is used again is passed as a copy."""
    return {name: tensor.copy() for name, tensor in batch.items()}


@functools.cache
def cpu_features() -> frozenset[str]:
    """The instruction sets that affect how an engine rounds. If the system lists none, the host's name stands in."""
    listing = Path("/proc/cpuinfo")
    if not listing.exists():
        return frozenset([platform.node()])
    found = re.findall(r"\b(?:avx|amx|fma|asimd|sve|i8mm|bf16)\w*", listing.read_text().partition("\n\n")[0])
    return frozenset([platform.machine(), *found])
