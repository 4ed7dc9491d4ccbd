"""Fixing the signature: from ``inputs``, ``example``, the model file or the first usable rows."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..checks.probes import plain_batches
from ..checks.reference import Reference
from ..codecs.base import Codec, DecodeOptions, Layout, Request
from ..codecs.detection import is_bare_value
from ..codecs.formats.plain import RawCodec
from ..core.columns.reading import is_text
from ..core.columns.table import Table
from ..core.errors import (
    ConfigError,
    InputError,
    ModelError,
    NoSignatureError,
    OutageError,
    Retryable,
    describe,
)
from ..core.names import name_set
from ..core.tensors import STRING, Limits, Specs, Tensors, TensorSpec, as_batch_of_one, show_specs
from ..models.base import ModelInfo
from ..models.calling import input_names_for
from ..models.outages import is_connection_failure, suppress_refusals
from ..reading.binder import Binder
from ..reading.blocks import MEMORY_BUDGET, Block, Failures
from ..reading.columns import Column, InputColumns, payloads_of
from ..reading.conform import Fitter
from ..reading.inputs import reader_for
from ..scoring.dry_run import DryRun, is_contract_breach
from ..scoring.plan import Signature
from .first_rows import FEW, MANY, FirstRows, spread
from .guesses import guesses, wider_dtypes, with_free_axes
from .naming import Naming
from .samples import Sample, in_settled_order

Candidate = tuple[Specs, Tensors]

_HOW_TO_DECLARE = "example=<one row's value>, or inputs={name: zs.TensorSpec(dtype, shape)}"


@dataclass(frozen=True)
class Proven:
    """A signature on which the model has run."""

    signature: Signature
    instance: Tensors
    """A batch of one that is known to score."""
    rows: tuple[Tensors, ...] = ()
    """Some of the job's own rows, each a batch of one that fits the signature. The model may refuse any."""
    table: Table | None = None
    """For a model that takes a table: the rows to check it on, as they came."""
    reference: Reference | None = None

    def with_signature(self, **changes: Any) -> Proven:
        return replace(self, signature=replace(self.signature, **changes))


@dataclass
class SignatureSearch:
    """One search for a signature on which the model runs."""

    run: DryRun
    codec: Codec | None
    limits: Limits
    many: bool
    known: dict[object, Proven]
    """Earlier searches' results by their first guess, so that like rows need no second dry run."""
    naming: Naming
    _refusals: list[tuple[Specs, Exception]] = field(default_factory=list)
    _problems: list[str] = field(default_factory=list)
    _unreachable: list[Exception] = field(default_factory=list)

    def declared(
        self, specs: Specs, known: Iterable[Tensors], source: InputColumns, rows: FirstRows | None
    ) -> Proven | None:
        """``known`` are instances without a batch axis; made-up ones and the job's rows come after them."""
        fitter = Fitter(specs, self.limits, False, Failures())
        batches = map(as_batch_of_one, known)
        fitted = (fitter.fit(Block.of_rows(np.arange(1), batch), Layout.INSTANCES) for batch in batches)
        instances = itertools.chain(
            (block.tensors for block in fitted if block is not None), plain_batches(specs)
        )
        proven = self._first_working((specs, instance) for instance in instances)
        for columns in rows.runs() if rows and not proven else ():
            if proven := self.fitting(specs, source, columns):
                break
        return proven

    def on_instance(self, specs: Specs, instance: Tensors) -> Proven | None:
        return self._first_working(iter([(specs, instance)]))

    def fitting(self, specs: Specs, source: InputColumns, columns: Sequence[Column]) -> Proven | None:
        blocks = list(itertools.islice(self._read(specs, source, columns), 4))
        picks = (block[at : at + 1] for block in blocks for at in range(0, len(block), -(-len(block) // 4)))
        return self._first_working((specs, pick.tensors) for pick in picks)

    def own_rows(
        self, specs: Specs, source: InputColumns, columns: Sequence[Column], count: int = FEW
    ) -> tuple[Tensors, ...]:
        """A few of the job's rows that fit ``specs``, within a memory budget."""
        rows: list[Tensors] = []
        room = MEMORY_BUDGET // 2 * count // FEW
        for block in self._read(specs, source, spread(columns, count)):
            for position in range(min(len(block), count - len(rows))):
                rows.append((row := block[np.array([position])]).tensors)
                if (room := room - row.nbytes) < 0:
                    return tuple(rows[:-1] or rows)
        return tuple(rows)

    def sample(
        self, source: InputColumns, columns: Sequence[Column], specs: Specs | None, is_example: bool = False
    ) -> Sample:
        """Reads the rows, and learns the order of their names where there is only one way to read it."""
        sample = Sample(self.codec, DecodeOptions(self.limits, specs, self.naming.orders, 1))
        sample.add(source, columns)
        self._problems += sample.problems
        self._unreachable += [] if sample.requests else sample.unreachable
        own = list(specs or (() if self.run.steps.preprocess else self.run.info.input_names))
        takes_one = len(own) < 2 or (not specs and self.run.info.required_inputs < 2)
        if is_example:
            self.naming.learn(sample.vector_names + sample.tensor_names)
        else:
            self.naming.learn(sample.ordered if len(own) > 1 else sample.tensor_names)
            self.naming.learn_of_vectors(sample.vector_names if takes_one else [])
        self._refuse_unknown_names(
            sample, own if specs or not self.run.info.takes_other_inputs else [], source
        )
        return sample

    def _refuse_unknown_names(self, sample: Sample, own: list[str], source: InputColumns) -> None:
        """If most rows have such names, the job is set up wrongly. Otherwise they are those rows' errors."""
        shown = Counter(map(name_set, sample.vector_names + sample.tensor_names)).most_common(1)
        if source.kind != "column" or not shown or 2 * shown[0][1] <= len(sample.requests):
            return
        binder, names = Binder(self.naming.orders), shown[0][0]
        if tensors := next((each for each in sample.tensor_names if name_set(each) == names), None):
            if len(own) > 1 and name_set(own).isdisjoint(names):
                check_names(
                    tensors, lambda given: binder.inputs(given, own[: len(given)], tensors in sample.ordered)
                )
        elif not names <= name_set(own):
            check_names(
                next(each for each in sample.vector_names if name_set(each) == names), binder.positions
            )

    def inferred(
        self, source: InputColumns, columns: Sequence[Column], is_example: bool = False
    ) -> Proven | None:
        info = ModelInfo() if self.run.steps.preprocess else self.run.info
        requests = [
            in_settled_order(request, self.naming.orders, info, keep_order=is_example)
            for request in self.sample(source, columns, self._raw_inputs(), is_example).requests
        ]
        decoded = self._from_requests(requests, info, is_example)
        is_literal = not self.codec and source.kind == "column" and (is_example or source.text_is_literal)
        if not is_literal or info.float_dtype or (as_text := self._as_text(columns[0], info)) is None:
            return decoded
        # Arithmetic such as x * 2 runs on text too, and gives text where it would give numbers.
        gives_text = [each is not None and is_text(each.signature.prediction) for each in (as_text, decoded)]
        return decoded if decoded and gives_text == [True, False] else as_text

    def _as_text(self, column: Column, info: ModelInfo) -> Proven | None:
        """A string such as "10115" is also a JSON number, but a function that takes text gets it as it is."""
        if not (isinstance(column, list) or is_text(column.type)):
            return None
        values = [each for each in payloads_of(column[:MANY]) if isinstance(each, str | bytes)]
        numbers = [each for each in values if is_bare_value(each)]
        with suppress_refusals():
            if 2 * len(numbers) > len(values) and (
                not isinstance(column, list) or isinstance(numbers[0], str)
            ):
                (name,) = input_names_for(["0"], info)
                text = numbers[0] if isinstance(numbers[0], str) else numbers[0].decode()
                instance: Tensors = {name: np.array([text], object)}
                return Proven(self.run.signature({name: TensorSpec(STRING)}, instance), instance)
        return None

    def _from_requests(self, requests: Sequence[Request], info: ModelInfo, is_example: bool) -> Proven | None:
        candidates = guesses(requests, info, self.many, self.limits, self._problems)
        first = next(candidates, None)
        if first is None:
            return None
        key = tuple(first[0].items())
        if key not in self.known and (proven := self._first_working(itertools.chain([first], candidates))):
            loosened = with_free_axes(proven.signature, proven.instance, self.run, requests)
            wider = wider_dtypes(loosened, proven.instance, self.run, is_example)
            self.known[key] = Proven(replace(loosened, wider=wider), proven.instance)
        return self.known.get(key)

    def failure(self, what: str) -> Exception:
        """Why nothing worked. ``what`` is where the instances came from."""
        for error in (*(error for _, error in self._refusals), *self._unreachable):
            if is_connection_failure(error):
                return Retryable(f"the dry run failed on all of {what}: {describe(error)}")
        for _, error in self._refusals:
            if is_contract_breach(error):
                is_ours = isinstance(error, ModelError)
                return error if is_ours else ModelError(f"the dry run failed: {describe(error)}")
        reasons = [
            f"on {show_specs(specs)} the model raised {describe(error)}"
            for specs, error in self._refusals[:1]
        ]
        reasons += [message for message, _ in Counter(self._problems).most_common(1)]
        if self.run.info.table:
            return ConfigError(
                f"the model scored none of {what}: {'; '.join(reasons) or 'there are none'}. Check the columns' "
                "types, or pass a row that it accepts as example={column: value}. To prepare the DataFrame yourself, "
                'pass zs.Model(function, takes="table") with a function that calls the model'
            )
        return ConfigError(
            f"the model's signature could not be fixed from {what}: {'; '.join(reasons) or 'there are none'}. "
            f"Pass an instance that the model accepts as {_HOW_TO_DECLARE}"
        )

    def fitter(self, specs: Specs) -> Fitter:
        info = None if self.run.steps.preprocess else self.run.info
        return Fitter.of(specs, self.limits, True, self.naming.orders, info)

    def _read(self, specs: Specs, source: InputColumns, columns: Sequence[Column]) -> Iterator[Block]:
        fitter, failures = self.fitter(specs), Failures()
        yield from reader_for(source, self.codec, fitter, FEW).read(columns[: len(source.columns)], failures)
        self._problems += (message for _, message in failures.by_row.values())

    def _raw_inputs(self) -> Specs | None:
        if not isinstance(self.codec, RawCodec):
            return None
        likely = next(iter((self.run.info.likely_inputs or {}).values()), None)
        dtype = likely.dtype if likely else self.run.info.float_dtype
        if dtype is None or self.run.steps.preprocess:
            raise ConfigError(f"packed bytes do not say their dtype, so format='raw' needs {_HOW_TO_DECLARE}")
        return {"0": TensorSpec(dtype, (None,))}

    def _first_working(self, candidates: Iterator[Candidate]) -> Proven | None:
        """Only if no candidate runs in a batch are they tried one by one: a wrong shape often runs alone."""
        retry = []
        for specs, instance in candidates:
            try:
                return Proven(self.run.signature(specs, instance), instance)
            except OutageError:
                raise
            except Exception as error:
                self._refusals.append((specs, error.with_traceback(None)))
                if not isinstance(error, ModelError):
                    retry.append((specs, instance))
        for specs, instance in retry[:8]:
            with suppress_refusals():
                return Proven(self.run.signature(specs, instance, one_at_a_time=True), instance)
        return None


def no_signature() -> ConfigError:
    return NoSignatureError(
        "this model does not declare its inputs, and there are no rows here to learn them from (a stream, a UDF "
        f"or a model to save). Give the Scorer {_HOW_TO_DECLARE}"
    )


def with_float_dtype(specs: Specs, dtype: str | None) -> Specs:
    return {
        name: TensorSpec(dtype, spec.shape, sparse=spec.sparse)
        if dtype and spec.dtype.startswith("float")
        else spec
        for name, spec in specs.items()
    }


def check_names(names: Sequence[str], match: Callable[[list[str]], object]) -> None:
    try:
        match(list(names))
    except InputError as error:
        raise ConfigError(f"the inputs do not match the model's: {error}") from None
