"""The model protocol: a picklable recipe that loads into a predict function."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
import pyarrow as pa

from ..core.columns.table import TableSpec, table_in
from ..core.errors import InputError, describe
from ..core.tensors import Specs, Tensors

Predict: TypeAlias = Callable[[Tensors], Any]
"""Takes ``{input: batch}`` and returns an array, or a dict or tuple of them, with the batch on axis 0.

The batch is the function's own copy. If it raises, the batch is halved until the bad row is found. ``ModelError``,
``ImportError`` and running out of memory are not blamed on a row.
"""

Step: TypeAlias = Callable[[Any], Any]
"""A whole-batch ``preprocess`` or ``postprocess`` function.

``preprocess`` gets an array (a dict of them for several inputs) and returns an array, a tuple or a dict of
arrays, or a list with one array or dict per instance where shapes differ. It may declare what it takes in an
``inputs`` attribute. ``postprocess`` gets the model's output, and may also return a list or an Arrow array.
"""

KEY_PREFIX = "key:"
"""A user's recipe that lists ``key_columns`` gets each as ``batch[KEY_PREFIX + column]``: strings, None for null."""

SHADOW = pa.field("shadow", pa.struct([("prediction", pa.null()), ("error", pa.string())]))
"""The extra column of ``zs.Shadow``."""
USAGE_COLUMN = pa.field("usage", pa.struct({"input_tokens": pa.int64(), "output_tokens": pa.int64()}))
"""The extra column of a model that is paid by the token. Unlike other extras, it is kept for a row that fails."""
REASONS = pa.field(
    "reasons",
    pa.list_(pa.struct({"column": pa.string(), "value": pa.string(), "contribution": pa.float64()})),
)
"""The extra column of ``zs.Model(model, explain=n)``."""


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
    """A guess from the model's first layer. It is tried only where the job has no usable row."""
    min_batch: int = 1
    max_batch: int | None = None
    key_columns: tuple[str, ...] = ()
    """The columns that choose which member answers a row. They are not inputs."""
    model_per_key: bool = False
    """Rows of one key are best scored together, since the next key may have to load a model."""
    extras: tuple[pa.Field, ...] = ()
    """The result columns that its answers add, with the type for one instance.

    In a struct, a field of the null type takes the type of the job's predictions.
    """
    takes_other_inputs: bool = False
    """It has ``**kwargs``, so names beyond ``input_names`` are no mistake."""
    column_names: tuple[str, ...] = ()
    """The table columns that the model was fitted on, in order."""
    table: TableSpec | None = None
    """It takes a table, as ``batch[TABLE]``. With ``inputs=``, or beside other members, it may still get tensors."""
    takes_missing: bool = False
    """A null among its numbers is a missing value, and reaches it as NaN."""
    efficient_batch: int = 0
    """The smallest batch that uses the model well. Batches are not made smaller just because calls are slow."""
    kept_dtypes: tuple[str, ...] = ()
    """A column of one of these dtypes reaches it unchanged, whatever dtype its signature has."""
    later_columns: TableSpec | None = None
    """For a scikit-learn Pipeline whose first stage records no column names: the columns of a later stage.

    They are taken for the model's own if neither the job nor ``example`` names any. That is not done if the spec
    ``is_open``, which means that the model may take further columns.
    """
    may_skip_zeros: bool = False
    """It may have been fitted on a sparse matrix, in which case it treats a zero that is not stored as missing."""
    gives_labels: bool = False
    is_half_precision: bool = False
    """Its answers round so coarsely that another batch or another machine may flip a label."""
    makes_own_calls: bool = False
    """It cuts a batch into calls itself, fails instances one by one, and in a costly job pays once for each."""
    has_limits: bool = False
    """The user has set limits on its requests, which hold for the whole job."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of earlier releases have the flag ``has_shadow`` in place of ``extras``."""
        vars(self).update(state | ({"extras": (SHADOW,)} if state.pop("has_shadow", False) else {}))

    def _version_parts(self) -> dict[str, Any]:
        """What goes into ``model_version``. Fields at their default are left out, so a new one changes no version."""
        parts = {
            each.name: value for each in fields(self) if (value := getattr(self, each.name)) != each.default
        }
        # An Arrow field pickles differently in each release of pyarrow, so only its name counts.
        return parts | ({"extras": [extra.name for extra in self.extras]} if self.extras else {})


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

    ``load`` may return a ``LoadedModel``, which can be closed. A recipe may also have these members:

    - ``holds_live_code``: true if its pickle can change between jobs, as a notebook's function can.
    - ``runs_on``: the name of the engine, which ``repr(scorer)`` shows.
    - ``uses_gpu``: false if it never runs on a GPU.
    - ``with_options(zs.Model)``: a recipe that honours ``method``, ``params`` and ``takes``.
    - ``own_output_type``: Spark DDL for its output, or None if the job's first row must be sent to find out. Only a
      costly model needs it.
    - ``draws_samples``: true if its options ask for a new answer to each row, even where rows are equal.
    - ``writes_text``: true for a language model. It then has ``with_system(text)``, ``with_reply_type(ReplyType)``
      and ``reply_type``, which is None until that has been called.
    - ``with_prompt(Prompt)``: a recipe that fills the template in itself, as one that takes images must.
    - ``fitted_categories()``: by column, an Arrow array of the categories that it knows. A profile counts the others.
    - ``score_classes()``: the classes that its scores are for, in their order, or an empty list.
    - ``gives_probabilities``: true if it honours ``probabilities=True`` and was given that option.
    - ``explainable(threads)``: a ``reasons.Explainable``, for a model that knows which of its scores to explain.
    - ``plain_route(copied)``: a recipe that holds a copy of the user's object has this method. It returns a recipe
      that calls the original, or a fresh copy if ``copied`` is true, so that the driver can compare the answers.
      It returns None if the original no longer exists.
    """

    def describe(self) -> ModelInfo: ...

    def load(self, placement: Placement) -> Predict: ...


def uses_gpu(recipe: Recipe) -> bool:
    return bool(getattr(recipe, "uses_gpu", True))


class SideAnswers(Protocol):
    """An extra that holds a second model's raw outputs. They still have to go through the job's own steps."""

    def take(self, positions: np.ndarray) -> SideAnswers: ...

    def after(self, postprocess: Step) -> SideAnswers: ...

    def to_arrow(self, prediction: pa.DataType) -> pa.Array: ...


@dataclass(frozen=True)
class Answer:
    """What a model says about a batch. A predict function may return one in place of its bare outputs.

    Every part has one entry for each instance of the batch.
    """

    outputs: Any
    versions: np.ndarray | None = None
    """The name of the model that answered each instance, where a router has chosen among several."""
    extras: Mapping[str, pa.Array | SideAnswers] = field(default_factory=dict)
    """The values of the result columns that ``ModelInfo.extras`` declares, by name."""
    errors: Sequence[str | None] | None = None
    """A message for each instance that failed, and None for the others. A failed instance's output is ignored.

    A model that knows which instances failed saves the calls that halving the batch would take.
    """

    def at(self, positions: np.ndarray, outputs: Any) -> Answer:
        """The answer for some of the instances. The caller has already picked their ``outputs``."""
        return Answer(
            outputs,
            None if self.versions is None else self.versions[positions],
            {name: extra.take(positions) for name, extra in self.extras.items()},
            None if self.errors is None else [self.errors[position] for position in positions],
        )

    def failures(self) -> list[tuple[int, str]]:
        """The position of each failed instance, with its message as one safe line."""
        errors = enumerate(() if self.errors is None else self.errors)
        return [(at, describe(InputError(message))) for at, message in errors if message is not None]

    def require_success(self) -> Answer:
        """Raises the first error, for callers that need an output for every instance."""
        for _, message in self.failures():
            raise InputError(message)
        return self


@dataclass(frozen=True)
class KeptChoice:
    """What a ``tolerance`` chose on some job's rows. It holds none of those rows."""

    engine: str | None = None
    """None if no engine was chosen for a CPU."""
    precision: str = "float32"
    graph: np.ndarray | None = None
    """The bytes of the ONNX graph in static int8, whose scales those rows gave."""
    ranges: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """For each input, the range of values that those scales cover."""
    resize_cost: tuple[float, float] | None = None
    """If images are resized by torch's kernel: the error that this makes, and the share of labels that it changes."""


@dataclass(frozen=True)
class SavedEngine:
    """The ``engine``, ``precision`` and ``tolerance`` of the Scorer that saved a folder, and what they led to."""

    engine: str
    precision: str | None
    tolerance: float | None
    choice: KeptChoice | None = None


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
    """Instances that are known to score. The dry run uses them for a model that refuses zeros and ones."""
    name_orders: tuple[tuple[str, ...], ...] = ()
    """A row may call its fields by other names than the model's inputs.

    Each tuple lists one such set of names, in the order of the model's inputs.
    """
    rows: tuple[Tensors, ...] = ()
    """Some of a job's own instances, on which to check an export. They are never stored or shipped."""
    output_type: str | None = None
    """Spark DDL for a prediction, where it was declared."""
    task: str | None = None
    """The ``task=`` that it was opened for."""
    traits: Traits = Traits()
    engine: SavedEngine | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "rows": ()}

    def _version_parts(self) -> dict[str, Any]:
        return {
            each.name: getattr(self, each.name)
            for each in fields(self)
            if each.name not in ("samples", "rows", "traits", "engine")
        }


def row_specs(package: Package) -> Specs | None:
    """The tensors of one row, as the package declares them, or else ``preprocess``, or without that the model."""
    if package.inputs or package.preprocess is None:
        return package.inputs or package.recipe.describe().inputs
    return getattr(package.preprocess, "inputs", None)


def output_type_of(package: Package) -> str | None:
    """The type of a prediction as Spark DDL, if it is known without a call."""
    own = None if package.postprocess else getattr(package.recipe, "own_output_type", None)
    return package.output_type or own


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
        return None  # Early releases passed tensors to an MLflow model's preprocess, and stored no signature.
    return TableSpec(is_open=True)  # A step in front of a table model gets a DataFrame with any columns.
