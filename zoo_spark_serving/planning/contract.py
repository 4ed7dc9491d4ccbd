"""A model's contract, settled on the driver: its signature, and what the rows' names stand for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from ..checks.comparing import agree
from ..checks.probes import vectors_of_any_width
from ..codecs.base import Codec
from ..core.columns.ddl import parse_ddl
from ..core.errors import ConfigError, InputError, ModelError
from ..core.names import Order, match_names
from ..core.tensors import STRING, Specs, Tensors, TensorSpec
from ..models.base import Package
from ..models.calling import input_names_for
from ..models.loaded import LoadedModel
from ..models.outages import suppress_refusals
from ..reading.columns import ONE_COLUMN, InputColumns
from ..scoring.dry_run import DryRun, NoTrialCalls
from ..scoring.plan import Steps
from ..scoring.settings import Settings
from .column_types import specs_of_columns
from .first_rows import FirstRows
from .naming import Naming
from .search import Proven, SignatureSearch, check_names, no_signature, with_float_dtype


@dataclass(frozen=True)
class Given:
    """What one job brings."""

    source: InputColumns = ONE_COLUMN
    rows: FirstRows | None = None
    types: Sequence[pa.DataType] = ()
    many: bool = False
    codec: Codec | None = None
    types_come_later: bool = False
    """Only the workers will see the columns' types, as with events and UDFs."""


@dataclass(frozen=True)
class Remembered:
    """What a Scorer had learnt from rows before it was pickled."""

    inputs: Specs | None = None
    wider: Mapping[str, str] = field(default_factory=dict)
    instance: Tensors = field(default_factory=dict)
    """A batch of one that fits ``inputs`` and is known to score. The model may refuse made-up ones."""
    name_orders: tuple[Order, ...] = ()
    mixes_rows: bool = False


class Contract:
    supervised: Callable[[Steps, pa.DataType | None], DryRun] | None = None
    """Makes the dry run, where that must not be in this process."""

    def __init__(
        self, package: Package, settings: Settings, inputs: Any, example: Any, load: Callable[[], LoadedModel]
    ) -> None:
        self._package, self._settings, self.info = package, settings, package.recipe.describe()
        self._inputs, self.example, self._load = _checked_inputs(inputs), example, load
        self.preprocess = package.preprocess
        self._naming = Naming(package.name_orders)
        self.is_fixed = self.declared_inputs is not None or example is not None
        self.example_has_names = False
        self.names_may_show = True
        """False once a job's payloads have turned out to hold no names."""
        self.proven: Proven | None = None
        """The latest signature."""
        self.remembered = Remembered()
        self._inferred: dict[object, Proven] = {}
        self._whole_inputs: list[str] = []
        self._as_integers: dict[tuple[str, ...], Proven | None] = {}

    @property
    def naming(self) -> Naming:
        if self.preprocess is None:  # An estimator may have been fitted anew since the last job.
            recipe = self._package.recipe
            info = recipe.describe() if getattr(recipe, "holds_live_code", False) else self.info
            self._naming.fitted = info.column_names
        return self._naming

    @property
    def own_inputs(self) -> Specs | None:
        return self._inputs or self._package.inputs

    @property
    def models_inputs(self) -> Specs | None:
        """Those that the model or its first step declares."""
        in_model_file = None if self.preprocess else self.info.inputs
        return self._package.inputs or getattr(self.preprocess, "inputs", None) or in_model_file

    @property
    def declared_inputs(self) -> Specs | None:
        return self._inputs or self.models_inputs

    def shown_by_example(self, given: Given) -> list[Any]:
        """The types, shapes and orders of names that only the example has settled."""
        signature = self.fixed(given).signature
        orders = self.naming.foreign(list(signature.inputs))
        shown: list[Any] = [
            o for o in orders if o in self.naming.declared and o not in self._package.name_orders
        ]
        if not self.declared_inputs:
            shown += [*signature.inputs.items(), *signature.wider.items(), *self._whole_inputs]
        return shown

    def dry_run(self) -> DryRun:
        steps = Steps(self.preprocess, self._package.postprocess)
        declared = parse_ddl(self._package.output_type) if self._package.output_type else None
        if self._package.traits.costly:
            return NoTrialCalls(
                LoadedModel.of(dict), self.info, steps, self._settings.fixed_batch_size, declared
            )
        if self.supervised is not None:
            return self.supervised(steps, declared)
        return DryRun(self._load(), self.info, steps, self._settings.fixed_batch_size, declared)

    def search(self, given: Given, naming: Naming) -> SignatureSearch:
        return SignatureSearch(
            self.dry_run(), given.codec, self._settings.limits, given.many, self._inferred, naming
        )

    def fixed(self, given: Given) -> Proven:
        """The signature from ``inputs``, ``example`` or the model file."""
        if self.proven is None:
            self._settle(self._from_declaration(self.search(given, self.naming), given))
        assert self.proven is not None
        return self.proven

    def for_job(self, given: Given, naming: Naming) -> Proven:
        if self.is_fixed:
            return self._with_bigints(self.fixed(given), given, naming)
        if given.rows is None and self._latest(given) is None:
            raise no_signature()
        if given.source.kind == "named" and self.preprocess is None:
            check_names(given.source.inputs, lambda names: input_names_for(names, self.info))
        search = self.search(given, naming)
        for columns in given.rows.runs() if given.rows else ():
            if proven := search.inferred(given.source, columns):
                return self._settle(proven)
        return self._without_rows(search, given)

    def _latest(self, given: Given) -> Proven | None:
        """The latest signature. One from before the Scorer was pickled is tried on the model again."""
        before = self.remembered
        if self.proven is None and before.inputs:
            search = self.search(given, self.naming)
            if proven := search.on_instance(before.inputs, before.instance):
                self._settle(proven.with_signature(wider=before.wider))
        return self.proven

    def _settle(self, proven: Proven) -> Proven:
        self._drop_padding_if_it_shows(proven)
        self.proven = proven
        return proven

    def _from_declaration(self, search: SignatureSearch, given: Given) -> Proven:
        specs = self.declared_inputs
        if specs is None:
            proven = search.inferred(ONE_COLUMN, [[self.example]], is_example=True)
        else:
            proven = self._from_specs(search, specs, given)
        if proven is None:
            raise search.failure("example=" if self.example is not None else "its declared inputs")
        if self.example is not None:
            self._learn_from_example(search, proven)
        return proven

    def _from_specs(self, search: SignatureSearch, specs: Specs, given: Given) -> Proven | None:
        if self.preprocess is None:
            check_names(list(specs), lambda names: input_names_for(names, self.info))
        if self.example is not None:
            search.sample(ONE_COLUMN, [[self.example]], specs, is_example=True)
        # Declared doubles still reach a float32 model, unless it takes them as they are.
        cast = with_float_dtype(specs, None if self.preprocess else self.info.float_dtype)
        for attempt in (specs,) if cast == specs else (specs, cast):
            if self.example is not None:
                proven = search.fitting(attempt, ONE_COLUMN, [[self.example]])
            else:
                proven = search.declared(attempt, self._package.samples, given.source, given.rows)
            if proven:
                return proven
        return self._latest(given)

    def _learn_from_example(self, search: SignatureSearch, proven: Proven) -> None:
        specs = proven.signature.inputs
        sample = search.sample(ONE_COLUMN, [[self.example]], specs, is_example=True)
        self.naming.declare_learnt()
        self.example_has_names = bool(sample.vector_names or sample.tensor_names)
        if self.declared_inputs or self.info.float_dtype or not sample.requests:
            return
        tensors = sample.requests[0].instances[0]
        with contextlib.suppress(InputError):
            fed = match_names(list(tensors), list(specs), orders=self.naming.orders)
            whole = (name for name, t in zip(fed, tensors.values(), strict=True) if t.dtype == np.int64)
            self._whole_inputs = [name for name in whole if specs[name].dtype == "float64"]

    def _with_bigints(self, proven: Proven, given: Given, naming: Naming) -> Proven:
        """``example=1`` is read as a float. For a bigint column that would round large values, so try int64."""
        if not self._whole_inputs:
            return proven
        specs, columns = proven.signature.inputs, specs_of_columns(given.source, given.types)
        try:
            inputs = match_names(list(columns), list(specs), orders=naming.orders)
        except InputError:
            return proven
        fed = dict(zip(inputs, columns.values(), strict=True))
        names = tuple(name for name in self._whole_inputs if (spec := fed[name]) and spec.dtype == "int64")
        if names and names not in self._as_integers:
            integers = {**specs, **{name: TensorSpec("int64", specs[name].shape) for name in names}}
            self._as_integers[names] = self.search(given, naming).fitting(
                integers, ONE_COLUMN, [[self.example]]
            )
        return self._as_integers.get(names) or proven

    def _without_rows(self, search: SignatureSearch, given: Given) -> Proven:
        """For a job that has no usable row, and must still give a result of the right type."""
        failure = search.failure("the first rows")
        if latest := self._latest(given):
            return latest
        likely = None if self.preprocess or isinstance(failure, ModelError) else self.info.likely_inputs
        if likely and (proven := search.declared(likely, [], given.source, None)):
            return self._settle(proven)
        is_empty = given.rows is not None and not len(given.rows.sample()[0])
        if is_empty and (specs := self._specs_of_columns(given)):
            # Not kept: made-up values prove too little for a later stream or UDF to go by.
            proven = search.declared(specs, vectors_of_any_width(specs), given.source, None)
            if proven:
                return proven
        raise failure

    def _specs_of_columns(self, given: Given) -> Specs | None:
        columns = specs_of_columns(given.source, given.types)
        specs = [spec for spec in columns.values() if spec]
        if not specs or len(specs) < len(columns):
            return None
        if self.preprocess:
            return dict(zip(columns, specs, strict=True))
        try:
            names = input_names_for(list(columns), self.info)
        except InputError:
            return None
        return with_float_dtype(dict(zip(names, specs, strict=True)), self.info.float_dtype)

    def _drop_padding_if_it_shows(self, proven: Proven) -> None:
        """A model that answers per token, or ignores the mask, would otherwise see a row's neighbours."""
        specs = proven.signature.inputs
        if not hasattr(self.preprocess, "without_padding") or any(
            s != TensorSpec(STRING) for s in specs.values()
        ):
            return
        texts, run = np.array(["a short text", "a rather longer text, " * 4], object), self.dry_run()
        is_harmless = False
        with suppress_refusals():  # a step that refuses the probe leaves it unproven
            alone, padded = (run.score(specs, dict.fromkeys(specs, some))[:1] for some in (texts[:1], texts))
            is_harmless = agree(alone, padded)
        if not is_harmless:
            self.preprocess = self.preprocess.without_padding()  # type: ignore[union-attr]


def _checked_inputs(inputs: Any) -> Specs | None:
    if inputs is None:
        return None
    if (
        not isinstance(inputs, Mapping)
        or not inputs
        or not all(isinstance(s, TensorSpec) for s in inputs.values())
    ):
        raise ConfigError(f"inputs must look like {{'x': zs.TensorSpec('float32', (128,))}}, got {inputs!r}")
    return dict(inputs)
