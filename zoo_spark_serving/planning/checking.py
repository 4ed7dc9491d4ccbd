"""The driver's checks of a model before a job.

``checked`` finds out whether a row's answer depends on the other rows of its batch, and whether the Scorer's copy
answers as the user's own object does. The answers that it gets become the reference for the workers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from ..checks import probes
from ..checks.comparing import TOLERANCE, Dependence, Finding, Reference, TrialOutputs, examine, shown_row
from ..core.columns.table import TABLE, Table, table_in
from ..core.errors import ConfigError, ContractError, OutageError
from ..core.tensors import Tensors, TensorSpec, as_batch_of_one
from ..core.tracebacks import warn
from ..models.base import Placement, Recipe
from ..models.blame import suppress_refusals
from ..models.libraries import environment
from ..models.loaded import load_model
from ..reading.base import Block
from ..scoring.dry_run import DryRun
from .search import TestedSignature
from .tables.converting import fitted_parts, without_harmful_casts
from .tables.nulls import MOST_NULL_COLUMNS, read_by_code, without_mixing_nulls

_QUICK_SECONDS = 0.01
"""A model that takes longer than this for one instance is checked on fewer rows."""
_MOST_PARTS = 4
"""A table's rows may fall into several blocks with different dtypes. Only this many are checked."""
_REFERENCE_BYTES = 2**14
"""The reference travels with every task, so it takes further rows only while they fit into this many bytes."""
_BETWEEN_MACHINES, _IN_HALF_PRECISION = 1e-3, 0.1
"""By what share a worker's answers may differ from the driver's: in general, and for a half-precision model."""
_TO_GO_ON = (
    "To score each row alone, pass batch_size=1. If it is meant so, pass zs.Model(model, deterministic=False)"
)


Case = tuple[Tensors, TrialOutputs]
"""A batch that the model accepts, with its answers."""


def checked(
    tested: TestedSignature, run: DryRun, recipe: Recipe, libraries: Sequence[str]
) -> TestedSignature:
    """Adds what the checks find to the signature. Raises ``ConfigError`` where the model would give wrong answers."""
    if tested.table is not None and (spec := table_in(tested.signature.inputs)) is not None:
        spec = without_mixing_nulls(run, without_harmful_casts(run, spec, tested.table), tested.table)
        tested = tested.with_signature(inputs={TABLE: spec})
    checker = _ModelChecker(run, tested)
    if not (cases := checker.cases()):
        return tested
    # If the model is already limited to one row at a time, a row has no neighbours to depend on.
    finding = Finding() if tested.signature.max_batch else checker.neighbours(*cases[0])
    if finding.dependences:
        first = finding.dependences[0]
        _report_mixing(run, recipe, f"the row {shown_row(cases[0][0], first.row)} {first}")
        tested = tested.with_signature(max_batch=1)
    elif finding.rounding == math.inf:
        warn(
            "the model is random: it gave the same batch different results. If it should not be, look for "
            "dropout that stays on, or state that it keeps between calls"
        )
    refuses_sparse = tested.signature.refuses_sparse and checker.tells_sparse_from_dense()
    tested = tested.with_signature(rounding=finding.rounding, refuses_sparse=refuses_sparse)
    if finding.rounding == math.inf:
        return tested
    checker.compare_with_own_object(recipe, *cases[0])
    tested = tested.with_signature(is_repeatable=not tested.signature.max_batch)
    return replace(tested, reference=checker.reference(cases, finding.rounding, libraries))


def rescored(tested: TestedSignature, run: DryRun) -> tuple[Reference | None, bool]:
    """Scores the reference's rows again. Gives a reference with the new answers, and whether they are unchanged."""
    if (old := tested.reference) is None:
        return None, False
    cases, is_same = [], True
    for batch, before in old.cases:
        now = run.answers_if_any(tested.signature.inputs, batch, tested.signature.min_batch)
        is_same &= now is not None and bool(before.gaps(now).max() <= old.tolerance)
        cases += [] if now is None else [(batch, now)]
    return old.with_cases(cases), is_same


class _ModelChecker:
    def __init__(self, run: DryRun, tested: TestedSignature) -> None:
        self.run, self.tested, self._specs = run, tested, tested.signature.inputs
        table = table_in(self._specs)
        self._table = None if table and table.is_for_a_prompt else table  # A prompt is checked as a text is.
        self._is_quick = tested.signature.seconds < _QUICK_SECONDS

    def _answers(self, batch: Tensors, run: DryRun | None = None) -> TrialOutputs | None:
        return (run or self.run).answers_if_any(self._specs, batch, self.tested.signature.min_batch)

    def cases(self) -> list[Case]:
        """The batches to check the model on. The first one holds different rows of one shape."""
        if self._table is not None and self.tested.table is not None:
            parts = sorted(fitted_parts(self.tested.table, self._table), key=len, reverse=True)
            batches = [part.tensors for part in parts[:_MOST_PARTS]] or [self.tested.instance]
        else:
            rows = max(by_kind(self.tested.rows), key=len, default=[self.tested.instance])
            batches = [joined(rows[:: max(len(rows) // 4, 1)][: 4 if self._is_quick else 2])]
        most = self.run.most_at_once(self.tested.instance)
        batches[0] = self._with_variants(batches[0])
        found = (self._accepted({name: tensor[:most] for name, tensor in batch.items()}) for batch in batches)
        return list(filter(None, found)) or list(filter(None, [self._accepted(self.tested.instance)]))

    def _with_variants(self, batch: Tensors) -> Tensors:
        """Adds changed copies of the first row to a small batch, in case the job's rows are all alike."""
        first = probes.rows_of(batch, [0])
        if len(Block.of_batch(batch)) > 16 or self.run.most_at_once(first) == 1:
            return batch
        scales = (1.0, 4.0, 0.25) if self._is_quick or self._table else (4.0,)
        variants = [probes.varied(first, scale, seed) for seed, scale in enumerate(scales)]
        return joined(
            [batch, *(each for each in variants if Block.of_batch(each).kind == Block.of_batch(batch).kind)]
        )

    def _accepted(self, batch: Tensors) -> Case | None:
        """The batch without the rows that the model refuses, and its answers."""
        if (answers := self._answers(batch)) is not None:
            return batch, answers
        count = len(Block.of_batch(batch))
        rows, _ = probes.accepted_and_refused(
            lambda at: bool(self._answers(probes.rows_of(batch, at))), count
        )
        for some in (rows, rows[:1]) if len(rows) else ():
            try:
                part = probes.rows_of(batch, some)
                return part, self.run.answers(self._specs, part, self.tested.signature.min_batch)
            except (ContractError, OutageError):
                raise
            except Exception:  # The user's model may take no batches at all, so one row is tried next.
                continue
        return None

    def neighbours(self, batch: Tensors, together: TrialOutputs) -> Finding:
        """Finds out whether a row's answer depends on the other rows of the batch."""
        count = len(together)
        # Two thirds of a large batch are left out, so that its mean and its median change too.
        reordered = np.roll(np.arange(count), -1) if count <= 8 else np.arange(count)[::-3]
        alone = list(range(min(count, 7 if count <= 8 else 3))) if count > 1 else []
        finding = examine(lambda rows: self._answers(probes.rows_of(batch, rows)), together, reordered, alone)
        if finding.dependences or finding.rounding == math.inf or not self._is_quick or self._table:
            return finding
        # A NaN spreads to any answer that depends on it, however weakly. It is tried in a batch of its own, since
        # answers that are all NaN would hide the differences that the trials above look for.
        first = probes.rows_of(batch, [0])
        if count > 1 and any(tensor.dtype.kind == "f" for tensor in first.values()):
            beside_nan = self._answers(joined([first, probes.varied(first, math.nan)]))
            beside_itself = self._answers(joined([first, first]))
            if beside_nan and beside_itself and beside_itself.gaps(beside_nan)[0] == math.inf:
                return Finding((Dependence(0, beside_nan.shown(0), beside_itself.shown(0), True),))
        return finding

    def compare_with_own_object(self, recipe: Any, batch: Tensors, ours: TrialOutputs) -> None:
        """A Scorer runs a copy of the user's model. This refuses the job if copying has changed the answers."""
        if not hasattr(recipe, "plain_route") or not self.run.is_in_this_process:
            return
        allowed = _IN_HALF_PRECISION if self.run.info.is_half_precision else TOLERANCE
        plain = self._answers_of(recipe, batch, copied=False)
        if plain is None or (gaps := plain.gaps(ours)).max() <= allowed:
            return
        # The user may have trained the model further since the Scorer copied it.
        afresh = self._answers_of(recipe, batch, copied=True)
        if afresh is not None and ours.gaps(afresh).max() <= allowed:
            row = int(gaps.argmax())
            raise ConfigError(
                f"the Scorer's copy of the model does not answer as the model does: the row "
                f"{shown_row(batch, row)} gets {ours.shown(row)}, and the model gives {plain.shown(row)}. "
                "Something in it does not survive copy.deepcopy, so look for a __getstate__ or a cache. Or pass "
                "a function that loads the model from its file and calls it"
            )

    def _answers_of(self, recipe: Any, batch: Tensors, copied: bool) -> TrialOutputs | None:
        """The answers of the user's own object, or of a new copy of it."""
        with suppress_refusals():
            if (other := recipe.plain_route(copied)) is not None:
                model = load_model(other, Placement())
                try:
                    return self._answers(batch, replace(self.run, model=model))
                finally:
                    model.close()
        return None

    def tells_sparse_from_dense(self) -> bool:
        """Whether the model may answer a sparse vector differently from the same vector with its zeros written out."""
        if self.run.info.key_columns or not self.run.info.kept_dtypes:
            return True
        ((name, spec),) = self._specs.items()
        zeros, min_batch = (
            as_batch_of_one(probes.made_up(self._specs, fill=0)),
            self.tested.signature.min_batch,
        )
        both = self._specs, {name: TensorSpec(spec.dtype, spec.shape, sparse=True)}
        return all(self.run.answers_if_any(specs, zeros, min_batch) is not None for specs in both)

    def reference(self, cases: Sequence[Case], rounding: float, libraries: Sequence[str]) -> Reference | None:
        """Keeps a few rows of each case, with their answers, for the workers to reproduce."""
        if self.run.info.model_per_key:  # A worker loads only the members that its rows need.
            return None
        kept = []
        for batch, answers in (*cases, *self._with_nulls(cases[0][0])):
            each = (Block.of_batch(batch).nbytes + answers.predictions.nbytes) / len(answers)
            count = max(int(_REFERENCE_BYTES / len(cases) / max(each, 1)), 1) if self._is_quick else 1
            count = len(answers) if self._table and len(answers) <= MOST_NULL_COLUMNS else count
            # The worker must score the same batch as the driver, since another shape would round in another way.
            batch = probes.rows_of(batch, np.arange(min(count, len(answers))))
            if (again := answers if count >= len(answers) else self._answers(batch)) is not None:
                kept.append((batch, again[np.arange(len(again))]))
        is_coarse = self.run.info.is_half_precision
        least = _IN_HALF_PRECISION if is_coarse else TOLERANCE if self._table else _BETWEEN_MACHINES
        has_firm_labels = not is_coarse and rounding < 1
        tolerance = max(least, 10 * rounding)
        return Reference(
            tuple(kept), tolerance, has_firm_labels, self.run.output_type, environment(libraries)
        )

    def _with_nulls(self, batch: Tensors) -> list[Case]:
        """Rows with nulls, for a table model. Versions of pandas differ most in how a null reaches the user's code."""
        if (spec := self._table) is None:
            return []
        row, nullable = cast(Table, batch[TABLE])[:1], {each.name for each in spec.columns if each.nullable}
        rows = [probes.with_null(row, name, 0) for name in read_by_code(spec, row) if name in nullable]
        part = max(fitted_parts(Table.joined(rows), spec), key=len, default=None) if rows else None
        return [case] if part and (case := self._accepted(part.tensors)) else []


def by_kind(rows: Sequence[Tensors]) -> list[list[Tensors]]:
    """Groups the rows that can be joined into one batch."""
    groups: dict[object, list[Tensors]] = {}
    for row in rows:
        groups.setdefault(Block.of_batch(row).kind, []).append(row)
    return list(groups.values())


def joined(batches: Sequence[Tensors]) -> Tensors:
    return Block.join(list(map(Block.of_batch, batches))).tensors


def _report_mixing(run: DryRun, recipe: Recipe, evidence: str) -> None:
    """Warns that rows will be scored one at a time, or refuses the job.

    For a function or a module, a row's answer by itself is the right one. An estimator is normally given the whole
    table, so its answer for one row alone may mean nothing.
    """
    found = f"the model mixes rows: {evidence}. The likely cause is {_likely_cause(recipe)}"
    if run.info.takes_missing and not run.steps.preprocess:
        raise ConfigError(
            f"the model mixes rows: {evidence}. Look for a step that learns from the rows that it is given, as "
            "get_dummies, a mean, a rank or to_datetime without a format do, and give it fixed or fitted values. "
            "Only if a row's answer by itself is the right one, pass batch_size=1"
        )
    if run.batch_size:
        raise ConfigError(f"{found}. {_TO_GO_ON}")
    warn(f"{found}. It is scored one row at a time, which is slower")


def _likely_cause(recipe: Recipe) -> str:
    module = getattr(recipe, "module", None)
    for name, layer in module.named_modules() if module is not None else ():
        where = f"{type(layer).__name__} {name!r}" if name else type(layer).__name__
        if getattr(layer, "batch_first", True) is False:
            return f"the {where}, which lacks batch_first=True and takes the batch for a sequence"
        if "BatchNorm" in type(layer).__name__ and getattr(layer, "running_mean", 0) is None:
            return f"the {where}, which has no running statistics"
        if "Softm" in type(layer).__name__ and getattr(layer, "dim", None) == 0:
            return f"the {where}, which works along the batch (dim=0)"
    return "a mean, max, sort, softmax or attention over axis 0, or over the whole batch"
