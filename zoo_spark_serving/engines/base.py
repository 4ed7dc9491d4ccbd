"""What an engine does: convert a model, and prove on trial batches that the result answers as the model does."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Protocol

from ..core.tensors import Tensors
from ..models.base import Predict, Recipe


@dataclass
class Trials:
    """Model inputs: what ``preprocess`` gives."""

    eager: Predict
    """The model as it came, whose answers count as right."""
    usual_rows: int
    """About the size of a worker's batch."""
    made_up: list[Tensors] = field(default_factory=list)
    """In several batch sizes and shapes."""
    own: list[Tensors] = field(default_factory=list)
    """The job's rows, each by itself."""
    refused: list[Tensors] = field(default_factory=list)
    """Those of either kind that torch raises on. They are in neither list above."""
    sample: list[Tensors] = field(default_factory=list)
    """With a tolerance: more of the job's rows, in small batches."""
    answers: dict[int, Any] = field(default_factory=dict)
    """Of ``eager``, by the ``id`` of a batch in these lists."""
    exported: Any = None
    """The graph, once an engine has made it, for the others to use."""

    def accept(self, batch: Tensors) -> bool:
        """Runs torch on a batch that is to join one of the lists, and notes its answer or its refusal."""
        try:
            self.answers[id(batch)] = self.eager(copied(batch))
        except Exception:
            self.refused.append(batch)
        return id(batch) in self.answers


@dataclass(frozen=True)
class Choice:
    recipe: Recipe
    report: str
    speed: float = 1.0
    """As a multiple of eager torch's, where it was timed."""
    is_notable: bool = False
    """A fallback, or less exact results, which should be seen without setting up logging."""
    wants_rows: bool = False
    """It was made without enough of them to use the tolerance."""


@dataclass(frozen=True)
class Verified:
    recipe: Recipe
    """What the workers will load."""
    measured: str
    """How far it is from eager torch, in words."""
    alone: Predict
    """The engine without any fallback to torch, on one thread, as in a Spark task."""
    batch: Tensors = field(default_factory=dict)
    """One that ``alone`` takes, for ``engine="auto"`` to time it on."""
    takes_most_rows: bool = True


class Engine(Protocol):
    """Either method raises, with the reason, where the engine cannot run this model."""

    name: str
    """As ``engine=`` and ``repr(scorer)`` spell it."""
    title: str
    precisions: tuple[str | None, ...]
    """The values of ``precision=`` that it serves. With None among them, ``engine="auto"`` tries it."""

    def convert(self, recipe: Recipe, trials: Trials, precision: str | None, cpu_only: bool) -> Any:
        """``cpu_only``: it is chosen for its speed on a CPU, so on a GPU it should run the model as it came."""

    def verify(self, converted: Any, trials: Trials, precision: str | None) -> Verified: ...


def copied(batch: Tensors) -> Tensors:
    return {name: tensor.copy() for name, tensor in batch.items()}
