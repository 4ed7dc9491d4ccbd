"""Searching for a signature by trying the model on candidates.

A candidate is a set of input specs with one instance that fits them. It comes from declared specs, or is guessed
from sample rows. The first candidate on which the model runs is the result. ``signature.py`` decides what to search.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import traceback
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ..checks.comparing import Reference, agree
from ..checks.probes import plain_batches
from ..codecs.base import Codec, DecodeOptions, Layout, Request
from ..codecs.detection import is_bare_value
from ..codecs.formats.plain import RawCodec
from ..core.columns.reading import is_text
from ..core.columns.table import Table
from ..core.errors import (
    ConfigError,
    DecodeError,
    InputError,
    ModelError,
    NoSignatureError,
    OutageError,
    Retryable,
    describe,
)
from ..core.names import Order, name_set, settled_positions, tensor_positions
from ..core.tensors import (
    BYTES,
    STRING,
    Limits,
    SparseTensor,
    Specs,
    Tensor,
    Tensors,
    TensorSpec,
    as_batch_of_one,
    dtype_of,
    show_specs,
)
from ..models.base import ModelInfo
from ..models.blame import is_connection_failure, suppress_refusals
from ..models.calling import input_names_for
from ..reading.base import MEMORY_BUDGET, Block, Column, Failures, InputColumns, payloads_of
from ..reading.fit import Extracted, Fitter, cast_tensor, inputs_fed, vector_positions
from ..reading.reader import InputReader
from ..scoring.dry_run import DryRun, NoTrialCalls, is_contract_breach
from ..scoring.plan import Signature
from .first_rows import FEW, MANY, JobInput, NameOrders, Sample, spread, text_of

Candidate = tuple[Specs, Tensors]

_FAMILIES_TRIED, _ROWS_TRIED = 4, 8
"""Guesses come from this many families of rows, and from about this many rows of each. See ``_worth_trying``."""
_DTYPE_COMBINATIONS = 32
"""For a model of several inputs, about this many combinations of dtypes are guessed for one row."""
_VALUES_SEEN = 2**20
"""A dtype is preferred if it holds the sample's values exactly. Only this many values of each row are checked."""
_NARROW_INTEGERS = {"int8", "int16", "int32", "uint8", "uint16", "uint32"}

_HOW_TO_DECLARE = "example=<one row's value>, or inputs={name: zs.TensorSpec(dtype, shape)}"


@dataclass(frozen=True)
class TestedSignature:
    """A signature on which the model has run, with the data that it ran on."""

    signature: Signature
    instance: Tensors
    """A batch of one that is known to score."""
    rows: tuple[Tensors, ...] = ()
    """Some of the job's own rows, each a batch of one that fits the signature. The model may refuse any."""
    table: Table | None = None
    """For a model that takes a table: the rows to check it on, before any cast."""
    reference: Reference | None = None
    """Once the model is checked: the answers that the workers must reproduce."""

    def with_signature(self, **changes: Any) -> TestedSignature:
        return replace(self, signature=replace(self.signature, **changes))


@dataclass
class SignatureSearch:
    """One search. It collects the model's errors, so that ``failure`` can say why nothing worked."""

    run: DryRun
    codec: Codec | None
    many: bool
    limits: Limits
    names: NameOrders
    _refusals: list[tuple[Specs, Exception]] = field(default_factory=list)
    _problems: list[str] = field(default_factory=list)
    _unreachable: list[Exception] = field(default_factory=list)

    def first_working(self, candidates: Iterable[Candidate]) -> TestedSignature | None:
        """Returns the signature of the first candidate on which the model runs, or None.

        Each candidate is first tried in batches of several instances. Only if none runs are they tried one instance at
        a time, since a wrong shape often runs that way too.
        """
        retry = []
        for specs, instance in candidates:
            try:
                return TestedSignature(self.run.signature(specs, instance), instance)
            except OutageError:
                raise
            except Exception as error:  # The user's model may raise anything for a wrong input.
                traceback.clear_frames(error.__traceback__)  # The frames' variables may hold much memory.
                self._refusals.append((specs, error))
                if not isinstance(error, ModelError):
                    retry.append((specs, instance))
        for specs, instance in retry[:_ROWS_TRIED]:
            with suppress_refusals():
                return TestedSignature(self.run.signature(specs, instance, one_at_a_time=True), instance)
        return None

    def failure(self, what: str) -> Exception:
        """The error to raise when no candidate worked. ``what`` says where the instances came from.

        Its cause is the model's first error, whose traceback shows the user the line that raised.
        """
        failure = self._explained(what)
        if self._refusals and all(failure is not error for _, error in self._refusals):
            failure.__cause__ = self._refusals[0][1]
        return failure

    def _explained(self, what: str) -> Exception:
        for error in (*(error for _, error in self._refusals), *self._unreachable):
            if is_connection_failure(error):
                return Retryable(f"the dry run failed on all of {what}: {describe(error)}")
        for _, error in self._refusals:
            if is_contract_breach(error):
                is_ours = isinstance(error, ModelError)
                return error if is_ours else ModelError(f"the dry run failed: {describe(error)}")
        reasons = [
            f"on {show_specs(on)} the model raised {describe(error)}" for on, error in self._refusals[:1]
        ]
        reasons += [message for message, _ in Counter(self._problems).most_common(1)]
        found = "; ".join(reasons) or "there are none"
        mend = "If that is a fault in your own code, mend it. " * bool(self._refusals)
        if self.run.info.table:
            own_way = (
                '. To prepare the DataFrame yourself, pass zs.Model(function, takes="table") with a function that '
                "calls the model"
            )
            return ConfigError(
                f"the model scored none of {what}: {found}. {mend}Check the columns' types, or pass a row that it "
                f"accepts as example={{column: value}}{own_way * bool(self.run.info.table.columns)}"
            )
        return ConfigError(
            f"the model's signature could not be fixed from {what}: {found}. {mend}The model gets many rows at "
            f"once, on axis 0. If it needs other rows, pass one that it accepts as {_HOW_TO_DECLARE}"
        )

    # When the specs are known

    def on_made_up(self, specs: Specs, known: Iterable[Tensors] = ()) -> TestedSignature | None:
        """Tries the ``known`` instances, which have no batch axis, and then made-up ones."""
        parts = (Extracted(Block.of_batch(as_batch_of_one(each)), Layout.INSTANCES) for each in known)
        fitted = (block.tensors for block in Fitter(specs, self.limits, False, Failures()).fit_all(parts))
        return self.first_working((specs, each) for each in itertools.chain(fitted, plain_batches(specs)))

    def on_rows(
        self, specs: Specs, source: InputColumns, columns: Sequence[Column]
    ) -> TestedSignature | None:
        """Tries up to four rows from each of the first four blocks."""
        blocks = list(itertools.islice(self._read(specs, source, columns), 4))
        picks = (block[at : at + 1] for block in blocks for at in range(0, len(block), -(-len(block) // 4)))
        return self.first_working((specs, pick.tensors) for pick in picks)

    def on_job(self, specs: Specs, given: JobInput) -> TestedSignature | None:
        """Tries ever more of the job's first rows."""
        runs = given.rows.runs() if given.rows else ()
        return next(filter(None, (self.on_rows(specs, given.source, columns) for columns in runs)), None)

    def own_rows(
        self, specs: Specs, source: InputColumns, columns: Sequence[Column], count: int = FEW
    ) -> tuple[Tensors, ...]:
        """Up to ``count`` of the job's rows that fit ``specs``, each as a batch of one, within a memory budget."""
        rows: list[Tensors] = []
        room = MEMORY_BUDGET // 2 * count // FEW
        for block in self._read(specs, source, spread(columns, count)):
            for position in range(min(len(block), count - len(rows))):
                rows.append((row := block[np.array([position])]).tensors)
                if (room := room - row.nbytes) < 0:
                    return tuple(rows[:-1] or rows)
        return tuple(rows)

    def _read(self, specs: Specs, source: InputColumns, columns: Sequence[Column]) -> Iterator[Block]:
        info, failures = None if self.run.steps.preprocess else self.run.info, Failures()
        reader = InputReader(
            source, self.codec, Fitter.of(specs, self.limits, True, self.names.orders, info), FEW
        )
        yield from reader.read(columns[: len(source.columns)], failures)
        self._problems += (message for _, message in failures.by_row.values())

    # When the specs must be guessed

    def sample(
        self, source: InputColumns, columns: Sequence[Column], specs: Specs | None, is_example: bool = False
    ) -> Sample:
        """Reads the rows without fitting them, and records the order of their names where that is not in doubt."""
        sample = Sample(source, columns, self.codec, DecodeOptions(self.limits, specs, self.names.orders, 1))
        self._problems += sample.problems
        self._unreachable += [] if sample.requests else sample.unreachable
        # Only the example may give an order to names that a model with several named inputs does not know,
        # unless the rows' protocol goes by order.
        own = list(specs or (() if self.run.steps.preprocess else self.run.info.input_names))
        takes_one = len(own) < 2 or (not specs and self.run.info.required_inputs < 2)
        if is_example:
            self.names.learn(sample.vector_names + sample.tensor_names)
        else:
            self.names.learn(sample.ordered if len(own) > 1 else sample.tensor_names)
            self.names.learn_of_vectors(sample.vector_names if takes_one else [])
        if source.kind == "column":
            self._refuse_unknown_names(sample, own if specs or not self.run.info.takes_other_inputs else [])
        return sample

    def _refuse_unknown_names(self, sample: Sample, own: list[str]) -> None:
        """Refuses the job if most rows have names that do not match ``own``, the model's input names.

        If only a few rows have such names, the job goes on and those rows fail later.
        """
        shown = Counter(map(name_set, sample.vector_names + sample.tensor_names)).most_common(1)
        if not shown or 2 * shown[0][1] <= len(sample.requests):
            return
        names, orders = shown[0][0], self.names.orders
        with refusing_wrong_names():
            if tensors := next((each for each in sample.tensor_names if name_set(each) == names), None):
                if len(own) > 1 and name_set(own).isdisjoint(names):
                    inputs_fed(tensors, own[: len(tensors)], orders, tensors in sample.ordered)
            elif not names <= name_set(own):
                vector_positions(
                    next(each for each in sample.vector_names if name_set(each) == names), orders
                )

    def inferred(
        self, source: InputColumns, columns: Sequence[Column], memo: dict[Any, Any], is_example: bool = False
    ) -> TestedSignature | None:
        """Guesses the signature from rows. ``memo`` has earlier results, so that like rows need no second search."""
        info = ModelInfo() if self.run.steps.preprocess else self.run.info
        sample = self.sample(source, columns, self._raw_inputs(), is_example)
        requests = [_in_model_order(each, self.names.orders, info, is_example) for each in sample.requests]
        candidates, decoded = self._guesses(requests, info), None
        if (first := next(candidates, None)) is not None:
            key = tuple(first[0].items())
            if key not in memo and (tested := self.first_working(itertools.chain([first], candidates))):
                tested = _with_free_axes(tested, self.run, requests)
                memo[key] = tested.with_signature(wider=_wider_dtypes(tested, self.run, is_example))
            decoded = memo.get(key)
        is_literal = not self.codec and source.kind == "column" and (is_example or source.text_is_literal)
        if not is_literal or info.float_dtype or (as_text := self._as_text(columns[0], info)) is None:
            return decoded
        # Arithmetic such as x * 2 runs on text too. Such a model gives text for text and numbers for numbers, and in
        # that case the strings are read as numbers.
        if as_text.signature.prediction is None:
            return as_text
        gives_text = [each is not None and is_text(each.signature.prediction) for each in (as_text, decoded)]
        return decoded if decoded and gives_text == [True, False] else as_text

    def _guesses(self, requests: Sequence[Request], info: ModelInfo) -> Iterator[Candidate]:
        """Each likely shape and dtype of some rows, beginning with the commonest kind of row."""
        # A costly or an async function is likely to write a number into a request, where 7.0 is not 7.
        keeps_integers = bool(info.input_names) and (
            isinstance(self.run, NoTrialCalls) or info.makes_own_calls
        )
        for request in _worth_trying(requests):
            request = replace(request, untyped=False) if keeps_integers and not info.float_dtype else request
            for instance in _first_instances(request, self.many):
                try:
                    names = input_names_for(list(instance), info)
                    dense = [_dense(tensor, name, self.limits) for name, tensor in instance.items()]
                except (InputError, DecodeError) as error:
                    self._problems.append(str(error))
                    continue
                choices = [_dtypes_for(name, request, requests, info) for name in instance]
                for tensors in _shapings(dense):
                    yield from _typed(names, tensors, choices)

    def _as_text(self, column: Column, info: ModelInfo) -> TestedSignature | None:
        """Tries strings such as "10115" as text. They are also JSON numbers, but the model may take text."""
        if not (isinstance(column, list) or is_text(column.type)):
            return None
        values = [each for each in payloads_of(column[:MANY]) if isinstance(each, str | bytes)]
        numbers = [each for each in values if is_bare_value(each)]
        if 2 * len(numbers) > len(values) and (not isinstance(column, list) or isinstance(numbers[0], str)):
            with suppress_refusals():
                (name,) = input_names_for(["0"], info)
                instance: Tensors = {name: np.array([text_of(numbers[0])], object)}
                return TestedSignature(self.run.signature({name: TensorSpec(STRING)}, instance), instance)
        return None

    def _raw_inputs(self) -> Specs | None:
        """Returns the specs with which the format ``raw`` reads a row, or None for any other format.

        That format needs a dtype, which is taken from the model's likely inputs or from its weights.
        """
        if not isinstance(self.codec, RawCodec):
            return None
        likely = next(iter((self.run.info.likely_inputs or {}).values()), None)
        dtype = likely.dtype if likely else self.run.info.float_dtype
        if dtype is None or self.run.steps.preprocess:
            raise ConfigError(f"packed bytes do not say their dtype, so format='raw' needs {_HOW_TO_DECLARE}")
        return {"0": TensorSpec(dtype, (None,))}


def no_signature() -> ConfigError:
    return NoSignatureError(
        "this model does not declare its inputs, and there are no rows here to learn them from (a stream, a UDF "
        f"or a model to save). Give the Scorer {_HOW_TO_DECLARE}"
    )


@contextlib.contextmanager
def refusing_wrong_names() -> Iterator[None]:
    """Turns an ``InputError`` about names that do not match into a ``ConfigError``.

    On a worker, such names are one row's error. On the driver they mean that the job is set up wrongly.
    """
    try:
        yield
    except InputError as error:
        raise ConfigError(f"the inputs do not match the model's: {error}") from None


# Making guesses


def _in_model_order(request: Request, orders: Sequence[Order], info: ModelInfo, keep_order: bool) -> Request:
    """Reorders a request's tensors, or the named values of its vector, as the workers will.

    The signature will list its inputs in the resulting order. Names that the model knows come in the model's order,
    unless ``keep_order``. If a vector has one named value for each of the model's inputs, it is split into those.
    """
    tensors, axis = request.instances[0], int(request.layout is Layout.BATCHED)
    names = request.columns or tuple(tensors)
    given = name_set(() if keep_order else names)
    own = tuple(name for name in info.input_names if name.casefold() in given)
    positions_of = settled_positions if request.columns else tensor_positions
    order = np.argsort(positions_of(names, [own, *orders]) or range(len(names)))
    if not request.columns:
        return replace(request, instances=[{names[at]: tensors[names[at]] for at in order}])
    ((name, vector),) = tensors.items()
    parts = {names[at]: at for at in order} if info.required_inputs == len(names) else {name: order}
    instance: Tensors = {key: np.asarray(np.take(np.asarray(vector), at, axis)) for key, at in parts.items()}
    return replace(request, instances=[instance])


def _first_instances(request: Request, many: bool) -> list[Tensors]:
    """Returns each possible reading of the request's first instance, as a batch of one.

    There can be two readings, since axis 0 may count instances or may belong to the instance.
    """
    tensors = request.instances[0]
    whole = as_batch_of_one(tensors)
    if request.layout is Layout.INSTANCES or not all(t.ndim and len(t) for t in tensors.values()):
        return [] if request.layout is Layout.BATCHED else [whole]
    first = {name: tensor[:1] for name, tensor in tensors.items()}
    if request.layout is Layout.BATCHED:
        return [first]
    if many:
        return [first, whole] if any(tensor.ndim > 1 for tensor in tensors.values()) else [whole, first]
    has_batch_of_one = request.layout is Layout.TENSOR_LIST and all(len(t) == 1 for t in tensors.values())
    return [whole, first] if has_batch_of_one else [whole]


def _worth_trying(requests: Sequence[Request]) -> Iterator[Request]:
    """Picks the rows to guess from, the commonest first.

    Rows of one *family* have the same names and numbers of axes. Within a family, rows of one *kind* also have the
    same shapes and dtypes.
    """
    families = _ranked(requests, lambda tensor, _: (tensor.ndim, tensor.dtype == object))
    for family in families[:_FAMILIES_TRIED]:
        kinds = _ranked(family, lambda tensor, untyped: (tensor.shape, untyped or tensor.dtype))[:_ROWS_TRIED]
        kinds.sort(
            key=lambda rows: any(0 in t.shape for t in rows[0].instances[0].values())
        )  # Empty ones last.
        # Four rows spread over each kind and its last row are picked, in case the model refuses some values.
        picks = [rows[:: -(-len(rows) // 4)] + rows[1:][-1:] for rows in kinds]
        yield from picks[0]
        turns = (row for turn in itertools.zip_longest(*picks[1:]) for row in turn if row is not None)
        yield from itertools.islice(turns, _ROWS_TRIED)


def _ranked(requests: Sequence[Request], trait: Callable[[Tensor, bool], Hashable]) -> list[list[Request]]:
    """Groups the requests whose tensors agree in ``trait``. The largest group comes first."""
    groups: dict[Hashable, list[Request]] = {}
    for request in requests:
        traits = ((name.casefold(), trait(t, request.untyped)) for name, t in request.instances[0].items())
        groups.setdefault(frozenset(traits), []).append(request)
    return sorted(groups.values(), key=len, reverse=True)


def _dense(tensor: Tensor, name: str, limits: Limits) -> np.ndarray:
    limits.check_shape(tensor.shape[1:], f"input {name!r}")
    return tensor.to_dense() if isinstance(tensor, SparseTensor) else tensor


def _shapings(tensors: list[np.ndarray]) -> Iterator[list[np.ndarray]]:
    yield tensors
    if any(tensor.ndim == 1 for tensor in tensors):  # a scalar may be meant as a vector of one
        yield [t[:, np.newaxis] if t.ndim == 1 and t.dtype != object else t for t in tensors]
        yield [t[:, np.newaxis] if t.ndim == 1 and t.dtype.kind == "f" else t for t in tensors]


def _dtypes_for(name: str, request: Request, requests: Sequence[Request], info: ModelInfo) -> list[str]:
    """The dtypes to try for one input, the likeliest first. Those that would change a value of the sample come last."""
    tensor = request.instances[0][name]
    own = dtype_of(tensor)
    if own in (STRING, BYTES):
        return [own]
    if tensor.dtype.kind == "f":
        order = [info.float_dtype or own, own, "int64", "float32", "float64"]
    elif request.untyped:  # JSON's [1, 2] may well be followed by [1.5, 2]
        order = [info.float_dtype or "float64", own, "float32", "float64"]
    else:
        order = [own, "int64", info.float_dtype or "float32", "float64"]
    numbers = _numbers_in(requests, name)
    return sorted(
        dict.fromkeys(order), key=lambda dtype: any(cast_tensor(t, dtype, name)[1] for t in numbers)
    )


def _numbers_in(requests: Sequence[Request], name: str) -> list[np.ndarray]:
    """All the numbers that the rows hold for one input, as a batch of one for each dtype."""
    by_dtype: dict[np.dtype, list[np.ndarray]] = {}
    for request in requests:
        if (tensor := request.instances[0].get(name)) is not None and tensor.dtype != object:
            values = tensor.values if isinstance(tensor, SparseTensor) else tensor
            by_dtype.setdefault(values.dtype, []).append(values.ravel()[:_VALUES_SEEN])
    return [np.concatenate(parts)[np.newaxis] for parts in by_dtype.values()]


def _typed(names: list[str], tensors: list[np.ndarray], choices: list[list[str]]) -> Iterator[Candidate]:
    """Combines the ``choices`` of dtype for each input, and skips a combination that would change a value."""
    inputs = list(zip(tensors, choices, strict=True))
    as_they_come = tuple(dtype_of(t) if t.dtype.kind != "f" else c[0] for t, c in inputs)
    two_each = [list(dict.fromkeys([c[0], "int64" if "int64" in c else c[0]])) for c in choices]
    mixed = itertools.chain(
        [tuple(c[0] for c in choices), as_they_come],
        itertools.islice(itertools.product(*two_each), _DTYPE_COMBINATIONS),
        itertools.islice(itertools.product(*choices), _DTYPE_COMBINATIONS),
    )
    for dtypes in dict.fromkeys(mixed):
        cast = dict(zip(names, map(cast_tensor, tensors, dtypes, names), strict=True))
        if not any(refused for _, refused in cast.values()):
            specs = {name: TensorSpec(dtype_of(t), t.shape[1:]) for name, (t, _) in cast.items()}
            yield specs, {name: tensor for name, (tensor, _) in cast.items()}


# Loosening a guess that worked


def _with_free_axes(tested: TestedSignature, run: DryRun, seen: Sequence[Request]) -> TestedSignature:
    """Sets an axis to None in the signature if the model also accepts another size on that axis."""
    signature, specs = tested.signature, tested.signature.inputs
    axes = {(name, axis): size for name, spec in specs.items() for axis, size in enumerate(spec.shape)}
    seen_sizes = Counter(size for request in seen for t in request.instances[0].values() for size in t.shape)

    def accepts(changed: list[tuple[str, int]], size: int) -> bool:
        resized = dict(tested.instance)
        for name, axis in changed:
            tensor = np.asarray(resized[name])
            if tensor.nbytes * size > max(MEMORY_BUDGET, tensor.nbytes) * max(tensor.shape[axis + 1], 1):
                return False
            resized[name] = tensor.take(np.arange(size), axis + 1, mode="wrap") if tensor.size else tensor
        with suppress_refusals():
            return bool(run.score(specs, resized, signature.min_batch).type == signature.prediction)
        return False

    free: set[tuple[str, int]] = set()
    for axis, size in axes.items():
        assert size is not None
        # Axes of one size may have to change together: token ids and their mask, or a square's sides.
        tied = [other for other, other_size in axes.items() if other_size == size]
        # Size 1 proves nothing, since it broadcasts against anything.
        others = [size + 1, size - 1, size * 2, size // 2, *(n for n, _ in seen_sizes.most_common(4))]
        sizes = [n for n in dict.fromkeys(others) if n > 1 and n != size]
        for changed in ([axis], tied) if len(tied) > 1 else ([axis],):
            if axis not in free and (not run.calls_the_model or any(accepts(changed, n) for n in sizes)):
                free.update(changed)
    loosened = {}
    for name, spec in specs.items():
        shape = [None if (name, axis) in free else size for axis, size in enumerate(spec.shape)]
        loosened[name] = TensorSpec(spec.dtype, shape)
    return tested.with_signature(inputs=loosened)


def _wider_dtypes(tested: TestedSignature, run: DryRun, is_example: bool) -> dict[str, str]:
    """Finds ``Signature.wider``, for a model that computes in whatever dtype it gets: 100 squared is 16 in uint8.

    If the dtype came from an example or from the model's weights, it was probably meant, and the model may scale by
    it. Then only integers are widened, and only if that leaves the instance's answer the same.
    """
    signature, instance = tested.signature, tested.instance
    is_meant = is_example or bool(run.info.float_dtype and not run.steps.preprocess)
    narrow = _NARROW_INTEGERS if is_meant else _NARROW_INTEGERS | {"float16", "float32"}
    specs = signature.inputs
    wider = {
        name: "int64" if spec.dtype in _NARROW_INTEGERS else "float64"
        for name, spec in specs.items()
        if spec.dtype in narrow
    }
    if not wider or sum(math.prod(tensor.shape) for tensor in instance.values()) * 8 > MEMORY_BUDGET:
        return {} if is_meant else wider  # It is too large to try. At worst, a wider row gets an error.

    def answer(dtypes: dict[str, str]) -> pa.Array:
        cast = {
            name: cast_tensor(t, dtypes.get(name, specs[name].dtype), name)[0] for name, t in instance.items()
        }
        return run.score(specs, cast, signature.min_batch)

    with suppress_refusals():
        wide = answer(wider)
        if not is_meant or agree(wide, answer({}), 1e-6):
            return wider
    return {}
