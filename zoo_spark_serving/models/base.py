"""The model protocol: a picklable recipe that loads into a predict function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
import pyarrow as pa

from ..core.columns.table import TableSpec
from ..core.tensors import Specs, Tensors

Predict: TypeAlias = Callable[[Tensors], Any]
"""Takes ``{input: batch}`` and returns an array, or a dict or tuple of them, with the batch on axis 0.

The batch is the function's own copy. Any exception is a bad row, found by bisection, except ``ModelError``,
``ImportError`` and running out of memory.
"""

Step: TypeAlias = Callable[[Any], Any]
"""A whole-batch ``preprocess`` or ``postprocess`` function.

``preprocess`` gets an array (a dict of them for several inputs) and returns an array, a tuple or a dict of
arrays, or a list with one array or dict per instance where shapes differ. It may declare what it takes in an
``inputs`` attribute. ``postprocess`` gets the model's output, and may also return a list or an Arrow array.
"""

KEY_PREFIX = "key:"
"""A user's recipe that lists ``key_columns`` gets each as ``batch[KEY_PREFIX + column]``: strings, None for null."""


@dataclass(frozen=True)
class Placement:
    """Where a model runs."""

    device: str = "cpu"
    threads: int | None = None
    """None leaves the process's own setting alone."""
    required: bool = False
    """The user named this device. Otherwise a model that cannot use a GPU may stay on the CPU."""


@dataclass(frozen=True)
class ModelInfo:
    """What a recipe knows about its model without running it."""

    inputs: Specs | None = None
    """The signature, where the model file has one."""
    input_names: tuple[str, ...] = ()
    """The parameters that inputs can bind to, in order, the required ones first."""
    required_inputs: int = 0
    float_dtype: str | None = None
    """The dtype for float inputs; None takes them as they come."""
    likely_inputs: Specs | None = None
    """Read off the first layer. Tried only where a batch has no usable row."""
    min_batch: int = 1
    max_batch: int | None = None
    key_columns: tuple[str, ...] = ()
    """Columns that route a row rather than feed the model."""
    model_per_key: bool = False
    """Rows of one key are best scored together, since the next key may have to load a model."""
    has_shadow: bool = False
    takes_other_inputs: bool = False
    """It has ``**kwargs``, so names beyond ``input_names`` are no mistake."""
    column_names: tuple[str, ...] = ()
    """The table columns that the model was fitted on, in order."""
    table: TableSpec | None = None
    """It takes a table, as ``batch[TABLE]``. With ``inputs=``, or beside other members, it may still get tensors."""
    takes_missing: bool = False
    """A null among its numbers is a missing value, and reaches it as NaN."""
    efficient_batch: int = 0
    """Smaller batches waste time even where a call is slow, as in generating text."""
    kept_dtypes: tuple[str, ...] = ()
    """A column of one of these dtypes reaches it unchanged, whatever dtype its signature has."""
    later_columns: TableSpec | None = None
    """For an estimator that does not say what it takes: the columns that a step further inside it knows.

    Unless they are open, they are most likely its own, and stand in where no job or example shows any.
    """
    may_skip_zeros: bool = False
    """It may have been fitted on a sparse matrix, and then takes what that left out for missing."""
    gives_labels: bool = False
    is_half_precision: bool = False
    """Its answers round so coarsely that another batch or another machine may flip a label."""

    def _version_parts(self) -> dict[str, Any]:
        """A field that a later release adds must leave the versions of other models as they are."""
        return {
            each.name: value for each in fields(self) if (value := getattr(self, each.name)) != each.default
        }


@dataclass(frozen=True)
class Traits:
    """What the user has declared of a model. The checks follow it."""

    deterministic: bool = True
    """A row gets the same answer at any time, on any worker and among any other rows."""
    costly: bool = False
    """Calls cost money, so none is made for a trial or a check, and no row is sent twice."""

    @classmethod
    def of_all(cls, parts: Sequence[Traits]) -> Traits:
        return cls(all(part.deterministic for part in parts), any(part.costly for part in parts))

    @property
    def may_be_compared(self) -> bool:
        return self.deterministic and not self.costly


@runtime_checkable
class Recipe(Protocol):
    """Holds a model in a form that pickles. Tensors and arrays inside it travel without copies.

    It may also have ``holds_live_code``, if what it pickles to can change between jobs, and ``runs_on``, the
    engine that ``repr(scorer)`` shows, and ``uses_gpu = False``.
    ``load`` may return a ``LoadedModel``, which can be closed.
    ``with_options(zs.Model)`` gives a recipe that honours ``method``, ``params`` and ``takes``, or refuses them.
    A recipe that copies the user's object has ``plain_route(copied)``. That gives a recipe which calls the object
    itself, or with ``copied`` a new copy of it, or None once the object is gone. The driver compares their answers.
    """

    def describe(self) -> ModelInfo: ...

    def load(self, placement: Placement) -> Predict: ...


def uses_gpu(recipe: Recipe) -> bool:
    return bool(getattr(recipe, "uses_gpu", True))


class SideAnswers(Protocol):
    """A second model's answer or error for each instance of a batch. None of these methods raises for a row."""

    def __getitem__(self, positions: np.ndarray | slice) -> SideAnswers: ...

    def after(self, postprocess: Step) -> SideAnswers: ...

    def to_arrow(self, prediction: pa.DataType) -> pa.Array:
        """The entries of the ``shadow`` column."""


@dataclass(frozen=True)
class Versioned:
    """What a predict function returns to name the model that answered each instance."""

    outputs: Any
    versions: np.ndarray | None = None
    shadow: SideAnswers | None = None


@dataclass(frozen=True)
class Package:
    """A model with all that came with it. A Scorer's own arguments win over these."""

    recipe: Recipe
    inputs: Specs | None = None
    """What a row holds, before ``preprocess``."""
    preprocess: Step | None = None
    postprocess: Step | None = None
    format: str = "auto"
    version: str | None = None
    samples: list[Tensors] = field(default_factory=list)
    """Instances known to score, for the dry run where zeros and ones would not do."""
    name_orders: tuple[tuple[str, ...], ...] = ()
    """Names that rows use and the model does not, each set in the order in which it meets the model."""
    rows: tuple[Tensors, ...] = ()
    """Some of a job's own instances, on which to check an export. They are never stored or shipped."""
    output_type: str | None = None
    """Spark DDL for a prediction, where it was declared."""
    task: str | None = None
    """The ``task=`` that it was opened for."""
    traits: Traits = Traits()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "rows": ()}

    def _version_parts(self) -> dict[str, Any]:
        return {
            each.name: getattr(self, each.name)
            for each in fields(self)
            if each.name not in ("samples", "rows", "traits")
        }
