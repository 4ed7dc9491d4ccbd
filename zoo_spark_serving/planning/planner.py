"""The driver's side of a Scorer, which makes a ``Job`` for each DataFrame, stream or call of ``predict``.

``Planner.plan`` takes four steps:

1. It binds the job's columns to the model's inputs (``signature.py``, or ``tables/`` for a table model).
2. It fixes the signature (in the same places).
3. It checks the model's answers (``checking.py``).
4. It chooses the engine (``engine.py``).

The last two are slow, so their result is kept for each signature. The planner also holds the model's pickle and its
loaded copies between jobs, and has ``versions.py`` work out ``model_version``.
"""

from __future__ import annotations

import contextlib
import functools
import math
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Final, NamedTuple

import numpy as np
import pyarrow as pa

from .. import codecs
from ..checks.comparing import Reference
from ..codecs.base import Codec, DecodeOptions
from ..codecs.paths import PathCodec
from ..core.columns.ddl import ddl_of, parse_ddl
from ..core.columns.reading import is_vector
from ..core.columns.table import TableSpec, table_in
from ..core.errors import ConfigError, ContractError, ScoringError, hiding_secrets
from ..core.secret import SecretValues, current_values
from ..core.tensors import SparseTensor, Tensors
from ..engines.base import Choice
from ..engines.tolerance import FEWEST_ROWS
from ..models.base import KeptChoice, Package, Placement, Recipe, SavedEngine, output_type_of, row_table
from ..models.blame import patiently, suppress_refusals
from ..models.costly.account import Account
from ..models.costly.store import Paid
from ..models.loaded import LoadedModel, load_model
from ..models.reasons import Explained
from ..reading.base import InputColumns
from ..reading.events.fields import Events
from ..reading.fit import sparse_question
from ..reading.payloads import field_names
from ..sandbox.client import SandboxPool
from ..sandbox.surroundings import Surroundings
from ..scoring.dry_run import DryRun, NoTrialCalls
from ..scoring.plan import Plan, Reply, Settings, Signature, Steps
from ..scoring.shipped import ShippedModel
from .checking import checked, rescored
from .engine import engine_for, kept_choice, preprocess_under
from .first_answer import learn_type, may_show_its_type
from .first_rows import MANY, Cost, FirstRows, JobInput
from .job import Description, Job, Setup
from .search import TestedSignature
from .signature import Remembered, SignatureFinder, pair_inputs, takes_pairs
from .supervised import DeadlyRowFilter, SupervisedRun, TrialProcess
from .tables import TableSignatureFinder
from .versions import PickleCache, is_scaled


class _CheckedModel(NamedTuple):
    """The result of steps 3 and 4."""

    tested: TestedSignature
    engine: Choice
    version: str
    """The ``model_version`` for which the result is known to hold."""


class Planner:
    surroundings: Callable[[], Surroundings] = staticmethod(Surroundings.here)
    """Gives what a supervised process must take over from this one. The Scorer sets one that knows of Spark."""

    def __init__(
        self,
        package: Package,
        settings: Settings,
        inputs: Any = None,
        example: Any = None,
        allowed_root: Any = None,
        overrides: tuple[str, ...] = (),
    ) -> None:
        self._codec, root = codecs.codec_for(package.format), None
        if allowed_root is not None:
            self._codec = paths = PathCodec(allowed_root, self._codec)
            root = paths.root
        if package.traits.costly and not (output_type_of(package) or may_show_its_type(package)):
            after = " after postprocess" * bool(package.postprocess)
            raise ConfigError(
                f"a costly model gets no trial call that would show the type of its answers{after}; declare it, as in "
                'zs.Model(model, output_type="string")'
                + ", around the zs.Model that it has"
                * bool(package.postprocess)
            )
        table = row_table(package, inputs if isinstance(inputs, Mapping) else None)
        if table and table.is_for_a_prompt:
            _check_reading_for_a_prompt(table, package.format, root)
        # A Pipeline whose first step keeps no column names may have been fitted on a table or on an array.
        takes_either = table and not table.columns and package.recipe.describe().later_columns is not None
        if takes_either and example is not None and not _is_a_record(example):
            table = None
        arguments = package, settings.limits, inputs, example, self._dry_run
        own = SignatureFinder(*arguments) if table is None else TableSignatureFinder(table, *arguments)
        self._finders: dict[object, SignatureFinder] = {"own": own}
        """One finder for each way in which the model can take rows. See ``_finders_for``."""
        if takes_either and example is None and not package.preprocess:
            self._finders["tensors"] = SignatureFinder(*arguments)
        self.setup: Final = Setup(
            package,
            own.info,
            settings,
            own.declared_inputs,
            root,
            table,
            inputs and dict(inputs),
            example,
            overrides,
        )
        self.id, self.generation = uuid.uuid4().hex, 0
        """The workers load the model anew for another ``id`` or ``generation``."""
        self.answers_id = uuid.uuid4().hex
        """The jobs of a costly model that are planned under the same id may use each other's answers."""
        self._learnt_type: pa.DataType | None = None
        self.own_requests = 0
        """The requests that were sent from the driver to learn that type."""
        self._pickles = PickleCache()
        self._loaded: dict[tuple[int, Placement], tuple[LoadedModel, dict[str, str | None], int]] = {}
        """Each loaded model, with the secrets' values and the generation at the time of loading."""
        self._checked: dict[object, _CheckedModel] = {}
        # These four are the latest job's, for ``describe`` and for saving.
        self._kept: KeptChoice | None = None
        self._finder, self._names = own, own.names
        runs_on = getattr(package.recipe, "runs_on", "torch")
        self._engine = settings.engine if runs_on == "torch" else runs_on

    @hiding_secrets()
    def plan(
        self,
        source: InputColumns,
        rows: FirstRows | None = None,
        types: Sequence[pa.DataType] = (),
        *,
        many: bool = False,
        reply: str | Codec | Reply | None = None,
        timings: bool = False,
        events: Events | None = None,
        is_served: bool = False,
    ) -> Job:
        """Makes the job for the columns ``source``, whose ``types`` are given where they are known.

        With ``events``, ``source`` names their fields. ``is_served`` marks a stream from ``serve``, whose driver
        judges ``max_error_rate`` in place of the workers.
        """
        package, settings = self.setup.package, self.setup.settings
        answer = reply if isinstance(reply, Reply | None) else codecs.codec_for(reply) or Reply.IN_KIND
        asks_for_requests = (many or reply is not None) and not (events or source.text_is_literal)
        is_literal = package.format == "text" or (self._codec is None and not asks_for_requests)
        names_files = bool(self.setup.allowed_root)
        source = replace(source, text_is_literal=is_literal and not names_files, names_files=names_files)
        types_come_later = events is not None or not source.columns
        given = JobInput(source, self._safe_to_read(rows), types, many, self._codec, types_come_later)

        finder, given, tested = patiently(functools.partial(self._bind_and_find_signature, given))
        if isinstance(package.recipe, Explained) and not table_in(tested.signature.inputs):
            package.recipe.check_order(given.source.names(given.types))
        (tested, engine, version), is_new = self._check_and_choose_engine(finder, given, tested)

        recipe, self._engine, self._kept, generation = (
            engine.recipe,
            engine.report,
            engine.kept,
            self.generation,
        )
        events = events and replace(events, source=given.source)
        signature, account = tested.signature, None
        if package.traits.costly:
            # A stream keeps its budget when its query is started again.
            name, traits = self.id if is_served else uuid.uuid4().hex, package.traits
            account = Account(
                name,
                self.answers_id,
                version,
                traits.deterministic,
                settings.timeout,
                settings.fixed_batch_size,
            )
        if account and signature.prediction is None:
            if self._learnt_type is None:
                self._learnt_type, account = learn_type(
                    self._load(recipe, Placement()), finder, given, signature, account
                )
                self.own_requests += sum(Paid.from_bytes(paid).requests for paid in account.known.values())
            signature = replace(signature, prediction=self._learnt_type)
        plan = Plan(
            signature, recipe.describe(), replace(settings, max_error_rate=None) if is_served else settings,
            events.read_from if events else given.source, version, many, reply is not None, timings,
            self._names.orders, events, is_served and settings.max_error_rate != 1, package.traits, account,
        )  # fmt: skip

        def reference() -> Reference | None:
            """Returns the reference for the workers.

            A reference from an earlier job is scored again, since the model may read a file or a secret that has
            changed.
            """
            is_current = is_new and generation == self.generation
            return tested.reference if is_current else rescored(tested, finder.dry_run())[0]

        steps = Steps(preprocess_under(engine, finder.preprocess), package.postprocess, given.codec, answer)
        pickled, load = functools.partial(self._pickles.of, recipe), functools.partial(self._load, recipe)
        sample = None if package.traits.costly else tested.instance
        return Job(plan, steps, recipe, pickled, load, finder.dry_run(), tested.instance, sample, reference)

    def _bind_and_find_signature(self, given: JobInput) -> tuple[SignatureFinder, JobInput, TestedSignature]:
        """Steps 1 and 2. If the model could take the rows in two ways, the first one on which it runs is used."""
        refusals: list[ScoringError] = []
        for finder in self._finders_for(given):
            try:
                tested = finder.signature_for(bound := finder.bind(given))
            except (ConfigError, ContractError) as error:
                refusals.append(error)
            else:
                self._finder = finder if "tensors" in self._finders else self._finder
                self._names = bound.names or finder.names
                return finder, bound, tested
        raise refusals[0]

    def _finders_for(self, given: JobInput) -> list[SignatureFinder]:
        """Returns a finder for each way in which the model could take this job's rows, in the order to try them.

        Most models have one way. A text model may take a pair of columns, and a Pipeline may take a table or an array.
        """
        own, setup, package = self._finders["own"], self.setup, self.setup.package
        may_be_a_pair = setup.inputs is None and setup.example is None and takes_pairs(package.recipe)
        if may_be_a_pair and (pair := pair_inputs(given.source.names(given.types), setup.declared_inputs)):
            finder = SignatureFinder(package, setup.settings.limits, pair, None, self._dry_run)
            return [self._finders.setdefault(tuple(pair), finder)]
        if "tensors" not in self._finders or given.source.kind != "column":
            return [own]
        if not given.types:
            return [self._finder]
        has_fields = pa.types.is_struct(given.types[0]) and not is_vector(given.types[0])
        return [own] if has_fields else [self._finders["tensors"], own]

    def _check_and_choose_engine(
        self, finder: SignatureFinder, given: JobInput, tested: TestedSignature
    ) -> tuple[_CheckedModel, bool]:
        """Takes steps 3 and 4. Returns their result, and whether that result is new and not from an earlier job.

        The steps are taken once for each signature. They are taken again when real rows come after made-up ones, or
        when the model is a function that has been edited and now gives other answers.
        """
        settings, version, key = self.setup.settings, self.version(), _key(tested)
        earlier = self._checked.get(key)
        is_edited = earlier and earlier.version != version and earlier.tested.reference
        if earlier and is_edited and not rescored(earlier.tested, finder.dry_run())[1]:
            earlier = None
        # With a tolerance, the engine is chosen again until a job has had enough rows to judge a lower precision on.
        wants_sample = settings.tolerance and (earlier is None or earlier.engine.wants_rows)
        sample = _rows_to_calibrate_on(finder, given, tested) if wants_sample else ()
        wants_rows = sample or earlier is None or not earlier.tested.rows
        worth = Cost.LITTLE if settings.engine == "torch" else Cost.WORK
        rows = _rows_to_check_on(finder, given, tested, worth) if wants_rows else ()
        if earlier is None or rows:
            mixes_rows = finder.remembered.mixes_rows or (earlier and earlier.tested.signature.max_batch)
            tested = replace(tested.with_signature(max_batch=1) if mixes_rows else tested, rows=rows)
            self._checked[key] = _CheckedModel(*self._check_anew(finder, tested, sample), version)
        else:
            self._checked[key] = earlier._replace(version=version)
        if self._checked[key].tested.signature.refuses_sparse:
            _refuse_sparse_rows(tested, given, rows or _rows_to_check_on(finder, given, tested, worth))
        return self._checked[key], earlier is None or bool(rows)

    def _check_anew(
        self, finder: SignatureFinder, tested: TestedSignature, sample: Sequence[Tensors]
    ) -> tuple[TestedSignature, Choice]:
        settings, package, run = self.setup.settings, self.setup.package, finder.dry_run()
        # Whether a sparse vector's zeros mean "missing" to XGBoost is in doubt, unless the user has said so.
        is_declared = self.setup.inputs or any(spec.sparse for spec in tested.signature.inputs.values())
        is_in_doubt = finder.info.may_skip_zeros and not (is_declared or finder.preprocess)
        tested = tested.with_signature(refuses_sparse=is_in_doubt)
        if package.traits.may_be_compared:
            tested = checked(tested, run, package.recipe, self._pickles.libraries)
        engine = engine_for(package, settings, run, tested, sample)
        # An exported graph takes only the dtype that it was made for.
        if engine.recipe is not package.recipe:
            tested = tested.with_signature(wider={})
        # The engine has made its own check of a lower precision.
        if settings.precision or settings.tolerance:
            tested = replace(tested.with_signature(rounding=math.inf), reference=None)
        return tested, engine

    # What is known between jobs

    def signature(self) -> Signature:
        """The declared signature, or else the latest job's. Raises ``ConfigError`` if there is neither."""
        return self._known().signature

    @hiding_secrets()
    def _known(self) -> TestedSignature:
        return self._finder.signature_for(JobInput(codec=self._codec))

    def describe(self) -> Description:
        inputs, prediction = self.setup.declared_inputs, None
        with contextlib.suppress(ScoringError):
            signature = self.signature()
            inputs, prediction = (
                signature.inputs,
                self._learnt_type if signature.prediction is None else signature.prediction,
            )
        binding = tuple(self._names.describe(list(inputs or {})))
        return Description(inputs, prediction, binding, self._engine, self.version())

    def as_package(self, needs_signature: bool) -> Package:
        """The model with all that was declared or learnt since it was opened, for saving or composing it."""
        package, finder, tested = replace(self.setup.package, engine=None), self._finder, self._finder.latest
        if tested is None and (needs_signature or finder.example is not None or finder.remembered.inputs):
            tested = self._known()
        version = package.version and self._pickles.version(
            package, self._declarations(), self.setup.overrides
        )
        if self._learnt_type is not None:
            package = replace(package, output_type=ddl_of(self._learnt_type))
        if tested is None:
            return replace(package, inputs=self.setup.inputs or package.inputs, version=version)
        inputs, sample = tested.signature.inputs, _without_batch_axis(tested.instance)
        rows = found.tested.rows if (found := self._checked.get(_key(tested))) else ()
        return replace(
            package,
            inputs=inputs,
            version=version,
            preprocess=finder.preprocess,
            # Samples are saved with the model. The example may be, but a row of the user's data must not.
            samples=[sample] if finder.example is not None and sample else package.samples,
            name_orders=finder.names.foreign(list(inputs)),
            rows=tuple(map(_without_batch_axis, rows)),
        )

    def engine_to_save(self) -> SavedEngine | None:
        settings = self.setup.settings
        if (settings.engine, settings.precision, settings.tolerance) == ("torch", None, None):
            return None
        kept = self._kept or kept_choice(self.setup.package, settings)
        return SavedEngine(settings.engine, settings.precision, settings.tolerance, kept)

    def remembered(self) -> Remembered:
        """What the jobs so far have shown, for an unpickled copy of this planner to ``remember``."""
        before, tested, orders = self._finder.remembered, self._finder.latest, self._finder.names.learnt
        mixes_rows = before.mixes_rows or any(
            each.tested.signature.max_batch for each in self._checked.values()
        )
        if tested is None:
            return replace(before, name_orders=orders, mixes_rows=mixes_rows)
        return Remembered(
            tested.signature.inputs, dict(tested.signature.wider), tested.instance, orders, mixes_rows
        )

    def remember(self, remembered: Remembered) -> None:
        if remembered.inputs and not table_in(remembered.inputs):
            self._finder = self._finders.get("tensors", self._finder)
        self._finder.remembered, self._finder.names.learnt = remembered, remembered.name_orders

    def version(self) -> str:
        """The ``model_version``, as of now. A function's version changes when the function is edited."""
        setup, settings = self.setup, self.setup.settings
        # At full precision every engine is checked to give torch's answers. At a lower one each rounds its own way.
        engine = settings.engine if settings.precision and settings.engine not in ("torch", "auto") else None
        arguments = self._declarations() | {"allowed_root": setup.allowed_root, "engine": engine}
        return self._pickles.version(setup.package, arguments, setup.overrides) + self.version_suffix

    def _declarations(self) -> dict[str, Any]:
        """What ``inputs`` and ``example`` declare beyond what the model does. The example's values do not count."""
        inputs, shown = list((self.setup.inputs or {}).items()), None
        if inputs == list((self._finder.models_inputs or {}).items()):
            inputs = []
        if self.setup.example is not None:
            with contextlib.suppress(ScoringError):  # No job can run with such an example.
                shown = self._finder.shown_by_example(JobInput(codec=self._codec))
        return {"inputs": inputs or None, "example": shown or None}

    @property
    def version_suffix(self) -> str:
        """The end of ``model_version``, which spells out the options that change answers.

        It names the tolerance and not the precision that was chosen for it, so that a job can resume on another CPU.
        """
        settings, format = self.setup.settings, self.setup.package.format
        scaled = format if is_scaled(format) else None
        parts = scaled, settings.precision, settings.tolerance and f"within-{settings.tolerance:g}"
        return "".join(f"-{part}" for part in parts if part)

    # Running the model on the driver

    @functools.cached_property
    def pool(self) -> SandboxPool:
        """The supervised processes of this Scorer's dry runs and of ``predict``."""
        return SandboxPool()

    @functools.cached_property
    def _trial(self) -> TrialProcess:
        return TrialProcess(self.pool, self.setup.settings.timeout, self.surroundings)

    def _load(self, recipe: Recipe, placement: Placement) -> LoadedModel:
        """Loads the model once, and again if a secret has changed, since a model may read one as it loads."""
        model, secrets, generation = self._loaded.get((id(recipe), placement), (None, {}, 0))
        if model is None or generation != self.generation or not secrets.items() <= current_values().items():
            model = load_model(recipe, placement)
            self._loaded[id(recipe), placement] = model, current_values(), self.generation
        return model

    def _dry_run(self, steps: Steps) -> DryRun:
        package, settings = self.setup.package, self.setup.settings
        output_type = parse_ddl(ddl) if (ddl := output_type_of(package)) else None
        arguments = self.setup.info, steps, settings.fixed_batch_size, output_type
        # Trials run on the CPU, since a cluster's driver seldom has a GPU.
        load = functools.partial(self._load, package.recipe, Placement())
        if package.traits.costly:
            return NoTrialCalls(LoadedModel.of(dict), *arguments)
        if not settings.always_isolates:
            return DryRun(load(), *arguments)
        # Pickling and reading the secrets may fail, so both are done here. Inside a trial call, such a failure would
        # look as if the model had refused a row.
        pickled = self._pickles.of(package.recipe)
        SecretValues(pickled.secrets)
        pack = functools.partial(ShippedModel.pack, package.recipe, pickled, steps)
        model = LoadedModel(lambda batch: load().answer(batch))
        return SupervisedRun(model, *arguments, process=self._trial, pack=pack)

    def _safe_to_read(self, rows: FirstRows | None) -> FirstRows | None:
        """With isolation, the first rows are first decoded in a supervised process, in case one hangs or crashes."""
        vars(self).pop("_trial", None)  # Crashes on the last job's rows must not count against this job.
        if rows is None or not self.setup.settings.always_isolates:
            return rows
        specs = None if self.setup.table else self.setup.declared_inputs
        options = DecodeOptions(self.setup.settings.limits, specs, (), 1)
        return rows.through(DeadlyRowFilter(self._trial, self._codec, options).fetching)


def _key(tested: TestedSignature) -> object:
    """Returns a key that is equal for signatures that can share one check. A table's rows are compared by identity."""
    signature = tested.signature
    return tuple(signature.inputs.items()), signature.prediction, signature.min_batch, tested.table


def _rows_to_check_on(
    finder: SignatureFinder, given: JobInput, tested: TestedSignature, worth: Cost
) -> tuple[Tensors, ...]:
    """Some of the job's rows. With a declared signature, they are fetched only at a cost up to ``worth``."""
    with suppress_refusals():  # A DataFrame that cannot be read will say so when it runs.
        if tested.table is None and given.rows and (not finder.is_fixed or given.rows.cost() <= worth):
            return finder.search(given).own_rows(tested.signature.inputs, given.source, given.rows.sample())
    return ()


def _rows_to_calibrate_on(
    finder: SignatureFinder, given: JobInput, tested: TestedSignature
) -> tuple[Tensors, ...]:
    """Rows on which a lower precision is calibrated and judged. There are none if the job has too few."""
    with suppress_refusals():
        if given.rows and given.rows.cost() <= Cost.WORK:
            rows = finder.search(given).own_rows(
                tested.signature.inputs, given.source, given.rows.wide_sample(), MANY
            )
            return rows if len(rows) >= FEWEST_ROWS else ()
    return ()


def _refuse_sparse_rows(tested: TestedSignature, given: JobInput, rows: Sequence[Tensors]) -> None:
    """Raises ``ConfigError`` if the job has sparse rows, or may have, to ask the user what their zeros mean.

    Without this check on the driver, every sparse row would get the same question as its error.
    """
    ((name, spec),) = tested.signature.inputs.items()
    has_sparse_rows = any(isinstance(tensor, SparseTensor) for row in rows for tensor in row.values())
    if has_sparse_rows or (given.types and is_vector(given.types[0]) and not rows):
        raise ConfigError(sparse_question(name, spec))


def _is_a_record(example: Any) -> bool:
    """Whether the example has named values: it is a dict, a Row or a JSON object."""
    if isinstance(example, str | bytes):
        return example.lstrip()[:1] in ("{", b"{")
    return isinstance(example, Mapping) or bool(field_names(example))


def _without_batch_axis(batch: Tensors) -> Tensors:
    return {name: tensor[0, ...] for name, tensor in batch.items() if isinstance(tensor, np.ndarray)}


def _check_reading_for_a_prompt(table: TableSpec, format: Any, allowed_root: str | None) -> None:
    if allowed_root and len(table.columns) > 1:
        raise ConfigError(
            f"allowed_root needs a prompt of one column, which names the file, got {list(table.names)[:5]}"
        )
    if isinstance(format, str) and format.startswith("image"):
        raise ConfigError(
            f"the format {format} would write pixel values into the prompt; without it, an image is sent whole"
        )
