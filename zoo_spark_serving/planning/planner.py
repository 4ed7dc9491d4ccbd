"""The driver's side of a Scorer: from a package and options to a ``Job`` for each DataFrame or stream."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

import numpy as np
import pyarrow as pa

from .. import codecs
from ..checks.reference import Reference
from ..codecs.base import Codec, DecodeOptions
from ..codecs.paths import PathCodec
from ..core.columns.structs import is_vector
from ..core.columns.table import TableSpec, table_in
from ..core.errors import ConfigError, ContractError, ScoringError, hiding_secrets
from ..core.secret import SecretValues, current_values
from ..core.tensors import Tensors
from ..engines.base import Choice
from ..engines.choice import choose_engine
from ..engines.tolerance import FEWEST_ROWS
from ..models.base import Package, Placement, Recipe
from ..models.loaded import LoadedModel, load_model
from ..models.outages import patiently, suppress_refusals
from ..models.samples import row_table
from ..reading.columns import InputColumns
from ..reading.events.spec import Events
from ..reading.pairs import pair_inputs, takes_pairs
from ..reading.values import field_names
from ..sandbox.client import SandboxPool
from ..sandbox.surroundings import Surroundings
from ..scoring.plan import Plan, Reply, Signature, Steps
from ..scoring.settings import Settings
from ..scoring.shipped import ShippedModel
from .binding import bind, refuse_sparse_rows
from .contract import Contract, Given, Remembered
from .dry_run.checking import checked, rescored
from .dry_run.supervised import DeadlyRowFilter, SupervisedRun, TrialProcess
from .dry_run.trials import trials_for
from .first_rows import MANY, Cost, FirstRows
from .job import Description, Job, Setup
from .naming import Naming
from .search import Proven
from .tables import TableContract
from .versions import PickleCache, is_scaled


class Planner:
    surroundings: Callable[[], Surroundings] = staticmethod(Surroundings.here)
    """For a supervised process. The layers above know of more than this one does."""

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
        if package.traits.costly and not package.output_type:
            raise ConfigError(
                "a costly model gets no trial call that would show the type of its answers; declare it, as in "
                'zs.Model(model, costly=True, output_type="string")'
            )
        table = row_table(package, inputs if isinstance(inputs, Mapping) else None)
        takes_either = bool(
            table and not table.columns and package.recipe.describe().later_columns is not None
        )
        table = None if takes_either and example is not None and not _is_a_record(example) else table
        self._new_contract = functools.partial(self._contract_of, package, settings, example)
        self._contract = contract = self._new_contract(table, inputs)
        """That of the latest job."""
        self._contracts: dict[object, Contract] = {"own": contract}
        if takes_either and example is None and not package.preprocess:
            self._contracts["tensors"] = self._new_contract(None, inputs)
        self.setup: Final = Setup(
            package, contract.info, settings, contract.declared_inputs, root, table, inputs and dict(inputs),
            example, overrides,
        )  # fmt: skip
        self._pickles, self.id, self.generation = PickleCache(), uuid.uuid4().hex, 0
        """The workers load the model anew for another ``id`` or ``generation``."""
        self._loaded: dict[tuple[int, Placement], tuple[LoadedModel, dict[str, str | None], int]] = {}
        """With the secrets' values and the generation at the time, since a model may read one as it loads."""
        self._proofs: dict[tuple[object, ...], list[tuple[Proven, Choice]]] = {}
        """By signature: the proof on made-up rows, if a job needed one, then that on real rows."""
        self._proven_versions: dict[object, str] = {}
        self._proofs_made = 0
        own_engine = getattr(package.recipe, "runs_on", "torch")
        self._naming, self._engine = (
            self._contract.naming,
            settings.engine if own_engine == "torch" else own_engine,
        )

    def _contract_of(
        self, package: Package, settings: Settings, example: Any, table: TableSpec | None, inputs: Any
    ) -> Contract:
        arguments = package, settings, inputs, example, self._load_on_cpu
        contract = Contract(*arguments) if table is None else TableContract(table, *arguments)
        contract.supervised = self._supervised_run if settings.always_isolates else None
        return contract

    def remembered(self) -> Remembered:
        """What the jobs so far have shown, for a copy of this planner to ``remember``."""
        before, proven = self._contract.remembered, self._contract.proven
        mixes_rows = any(each.signature.max_batch for proofs in self._proofs.values() for each, _ in proofs)
        orders, mixes_rows = self._contract.naming.learnt, mixes_rows or before.mixes_rows
        if proven is None:
            return dataclasses.replace(before, name_orders=orders, mixes_rows=mixes_rows)
        signature = proven.signature
        return Remembered(signature.inputs, dict(signature.wider), proven.instance, orders, mixes_rows)

    def remember(self, remembered: Remembered) -> None:
        if remembered.inputs and not table_in(remembered.inputs):
            self._contract = self._contracts.get("tensors", self._contract)
        self._contract.remembered, self._contract.naming.learnt = remembered, remembered.name_orders

    @functools.cached_property
    def pool(self) -> SandboxPool:
        """The supervised processes of this Scorer's dry runs and of ``predict``."""
        return SandboxPool()

    @functools.cached_property
    def _trial(self) -> TrialProcess:
        return TrialProcess(self.pool, self.setup.settings.timeout, self.surroundings)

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
        """``types`` are those of the source's columns, where known. With ``events``, ``source`` names their fields.

        ``is_served``: the job is a stream whose driver judges ``max_error_rate``.
        """
        package, settings = self.setup.package, self.setup.settings
        answer = reply if isinstance(reply, Reply | None) else codecs.codec_for(reply) or Reply.IN_KIND
        asks_for_requests = (many or reply is not None) and not (events or source.text_is_literal)
        is_literal = package.format == "text" or (self._codec is None and not asks_for_requests)
        source = dataclasses.replace(source, text_is_literal=is_literal and not self.setup.allowed_root)
        types_come_later = events is not None or not source.columns
        given = Given(source, self._safe_to_read(rows), types, many, self._codec, types_come_later)
        contract, given, self._naming, proven = patiently(functools.partial(self._signature_for, given))
        version = self.version()
        proofs_before = self._proofs_made
        proven, engine = self._proof(contract, proven, given, version)
        made_for = self.generation if self._proofs_made > proofs_before else None

        def reference() -> Reference | None:
            """The model may read a file or a secret that has changed since an earlier job."""
            return (
                proven.reference if made_for == self.generation else rescored(proven, contract.dry_run())[0]
            )

        recipe, self._engine = engine.recipe, engine.report
        events = events and dataclasses.replace(events, source=given.source)
        plan = Plan(
            proven.signature, recipe.describe(),
            dataclasses.replace(settings, max_error_rate=None) if is_served else settings,
            events.read_from if events else given.source, version, many, reply is not None, timings,
            self._naming.orders, events, is_served and settings.max_error_rate != 1, package.traits,
        )  # fmt: skip
        steps = Steps(contract.preprocess, package.postprocess, given.codec, answer)
        pickled, load = functools.partial(self._pickles.of, recipe), functools.partial(self._load, recipe)
        return Job(plan, steps, recipe, pickled, load, contract.dry_run(), proven.instance, reference)

    def signature(self) -> Signature:
        """The one that was declared, or else the latest job's. Raises where there is neither."""
        return self._known().signature

    def describe(self) -> Description:
        inputs, prediction = self.setup.declared_inputs, None
        with contextlib.suppress(ScoringError):
            signature = self.signature()
            inputs, prediction = signature.inputs, signature.prediction
        binding = tuple(self._naming.describe(list(inputs or {})))
        return Description(inputs, prediction, binding, self._engine, self.version())

    def as_package(self, needs_signature: bool) -> Package:
        """With all that was declared or learnt since it was opened."""
        package, contract, proven = self.setup.package, self._contract, self._contract.proven
        if proven is None and (needs_signature or contract.example is not None or contract.remembered.inputs):
            proven = self._known()
        version = package.version and self._pickles.version(
            package, self._declarations(), self.setup.overrides
        )
        if proven is None:
            return dataclasses.replace(package, inputs=contract.own_inputs, version=version)
        inputs, sample = proven.signature.inputs, _without_batch_axis(proven.instance)
        proofs = [each for (key, *_), found in self._proofs.items() if key == _key(proven) for each in found]
        return dataclasses.replace(
            package,
            inputs=inputs,
            version=version,
            preprocess=contract.preprocess,
            # Rows of a job are not the model's to keep.
            samples=[sample] if contract.example is not None and sample else package.samples,
            name_orders=contract.naming.foreign(list(inputs)),
            rows=tuple(_without_batch_axis(row) for each, _ in proofs for row in each.rows),
        )

    def _signature_for(self, given: Given) -> tuple[Contract, Given, Naming, Proven]:
        """Where the model could take the job's rows in two ways, the first on which it runs."""
        refusals: list[ScoringError] = []
        for contract in self._contracts_for(given):
            try:
                if isinstance(contract, TableContract):
                    own = dataclasses.replace(given, source=contract.source_for(given))
                    found = own, contract.naming, contract.for_job(own, contract.naming)
                else:
                    found = bind(
                        contract,
                        dataclasses.replace(given, source=dataclasses.replace(given.source, for_table=False)),
                    )
            except (ConfigError, ContractError) as error:
                refusals.append(error)
            else:
                self._contract = contract if "tensors" in self._contracts else self._contract
                return contract, *found
        raise refusals[0]

    def _contracts_for(self, given: Given) -> list[Contract]:
        own, setup, source = self._contracts["own"], self.setup, given.source
        may_be_a_pair = setup.inputs is None and setup.example is None and takes_pairs(setup.package.recipe)
        if may_be_a_pair and (pair := pair_inputs(source.names(given.types), setup.declared_inputs)):
            if tuple(pair) not in self._contracts:
                self._contracts[tuple(pair)] = self._new_contract(None, pair)
            return [self._contracts[tuple(pair)]]
        if "tensors" not in self._contracts or source.kind != "column":
            return [own]
        if not given.types:
            return [self._contract]
        has_fields = pa.types.is_struct(given.types[0]) and not is_vector(given.types[0])
        return [own] if has_fields else [self._contracts["tensors"], own]

    @hiding_secrets()
    def _known(self) -> Proven:
        return self._contract.for_job(Given(codec=self._codec), self._contract.naming)

    def version(self) -> str:
        setup, settings = self.setup, self.setup.settings
        # At full precision every engine is checked to give torch's answers. At a lower one each rounds its own way.
        engine = settings.engine if settings.precision and settings.engine not in ("torch", "auto") else None
        arguments = self._declarations() | {"allowed_root": setup.allowed_root, "engine": engine}
        return self._pickles.version(setup.package, arguments, setup.overrides) + self.version_suffix

    def _declarations(self) -> dict[str, Any]:
        """What ``inputs`` and ``example`` say beyond what the model does. The example's values are no part of it."""
        inputs, shown = list((self.setup.inputs or {}).items()), None
        if inputs == list((self._contract.models_inputs or {}).items()):
            inputs = []
        if self.setup.example is not None:
            with contextlib.suppress(ScoringError):  # No job can run with such an example.
                shown = self._contract.shown_by_example(Given(codec=self._codec))
        return {"inputs": inputs or None, "example": shown or None}

    @property
    def version_suffix(self) -> str:
        """The options that change answers. Not what a tolerance chose, or a job could not resume on another CPU."""
        settings, format = self.setup.settings, self.setup.package.format
        scaled = format if is_scaled(format) else None
        parts = scaled, settings.precision, settings.tolerance and f"within-{settings.tolerance:g}"
        return "".join(f"-{part}" for part in parts if part)

    def _load(self, recipe: Recipe, placement: Placement) -> LoadedModel:
        model, secrets, generation = self._loaded.get((id(recipe), placement), (None, {}, 0))
        if model is None or generation != self.generation or not secrets.items() <= current_values().items():
            model = load_model(recipe, placement)
            self._loaded[id(recipe), placement] = model, current_values(), self.generation
        return model

    def _load_on_cpu(self) -> LoadedModel:
        return self._load(self.setup.package.recipe, Placement())  # a cluster's driver seldom has a GPU

    def _supervised_run(self, steps: Steps, output_type: pa.DataType | None) -> SupervisedRun:
        recipe, setup = self.setup.package.recipe, self.setup
        pickled = self._pickles.of(recipe)  # here, or its failure would pass for the model refusing a row
        SecretValues(pickled.secrets)  # and so would that of a missing variable
        return SupervisedRun(
            LoadedModel(lambda batch: self._load_on_cpu().answer(batch)), setup.info, steps,
            setup.settings.fixed_batch_size, output_type,
            process=self._trial, pack=lambda: ShippedModel.pack(recipe, pickled, steps),
        )  # fmt: skip

    def _safe_to_read(self, rows: FirstRows | None) -> FirstRows | None:
        vars(self).pop("_trial", None)  # what the last job's rows did says nothing of this job's
        if rows is None or not self.setup.settings.always_isolates:
            return rows
        specs = None if self.setup.table else self.setup.declared_inputs
        options = DecodeOptions(self.setup.settings.limits, specs, (), 1)
        return rows.through(DeadlyRowFilter(self._trial, self._codec, options).fetching)

    def _own_rows(self, contract: Contract, proven: Proven, given: Given) -> tuple[Tensors, ...]:
        """Rows to check the model on. With a declared signature, only if cheap to fetch or an engine needs them."""
        worth = Cost.LITTLE if self.setup.settings.engine == "torch" else Cost.WORK
        with suppress_refusals():
            if proven.table is None and given.rows and (not contract.is_fixed or given.rows.cost() <= worth):
                search = contract.search(given, self._naming)
                return search.own_rows(proven.signature.inputs, given.source, given.rows.sample())
        return ()

    def _sample(self, contract: Contract, proven: Proven, given: Given) -> tuple[Tensors, ...]:
        """Rows to calibrate and judge a lower precision on. None if there are too few."""
        rows: tuple[Tensors, ...] = ()
        with suppress_refusals():
            if given.rows and given.rows.cost() <= Cost.WORK:
                search, specs = contract.search(given, self._naming), proven.signature.inputs
                rows = search.own_rows(specs, given.source, given.rows.wide_sample(), MANY)
        return rows if len(rows) >= FEWEST_ROWS else ()

    def _proof(self, contract: Contract, proven: Proven, given: Given, version: str) -> tuple[Proven, Choice]:
        """Checks the model and tries the engine once for each signature, and again when its first real rows come.

        A function that has changed since has another ``version``, and is checked anew if its answers have changed.
        """
        proofs = self._proofs.setdefault(key := (_key(proven), proven.table), [])
        was_changed = proofs and self._proven_versions.get(key) != version
        if was_changed and proofs[-1][0].reference and not rescored(proofs[-1][0], contract.dry_run())[1]:
            proofs.clear()
        self._proven_versions[key] = version
        settings, package = self.setup.settings, self.setup.package
        wants_sample = settings.tolerance and (not proofs or proofs[-1][1].wants_rows)
        sample = self._sample(contract, proven, given) if wants_sample else ()
        if sample or not (proofs and proofs[-1][0].rows):
            proven = dataclasses.replace(proven, rows=self._own_rows(contract, proven, given))
        if proven.rows or not proofs:
            run = contract.dry_run()
            is_declared = self.setup.inputs or any(spec.sparse for spec in proven.signature.inputs.values())
            is_in_doubt = contract.info.may_skip_zeros and not (is_declared or contract.preprocess)
            proven = proven.with_signature(refuses_sparse=is_in_doubt)
            if package.traits.may_be_compared:
                was_limited = contract.remembered.mixes_rows or any(
                    each.signature.max_batch for each, _ in proofs
                )
                proven = checked(proven, run, package.recipe, self._pickles.libraries, was_limited)
            trials = functools.partial(trials_for, run, proven, sample)
            engine = Choice(package.recipe, getattr(package.recipe, "runs_on", "torch"))
            if settings.engine != "torch" or settings.precision:
                engine = choose_engine(
                    package.recipe, settings.engine, settings.precision, settings.tolerance, trials
                )
            if engine.recipe is not package.recipe:  # A graph takes one dtype.
                proven = proven.with_signature(wider={})
            if settings.precision or settings.tolerance:  # A lower precision has its own check.
                proven = dataclasses.replace(proven.with_signature(rounding=math.inf), reference=None)
            proofs.append((proven, engine))
            self._proofs_made += 1
        if proofs[-1][0].signature.refuses_sparse:
            refuse_sparse_rows(
                dataclasses.replace(proven, rows=proven.rows or self._own_rows(contract, proven, given)),
                given,
            )
        return proofs[-1]


def _key(proven: Proven) -> object:
    return tuple(proven.signature.inputs.items()), proven.signature.prediction, proven.signature.min_batch


def _is_a_record(example: Any) -> bool:
    text = example.decode(errors="replace") if isinstance(example, bytes) else example
    return isinstance(example, Mapping) or bool(field_names(example)) or str(text).lstrip().startswith("{")


def _without_batch_axis(batch: Tensors) -> Tensors:
    return {name: tensor[0, ...] for name, tensor in batch.items() if isinstance(tensor, np.ndarray)}
