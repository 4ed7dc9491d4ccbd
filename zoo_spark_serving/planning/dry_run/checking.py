"""The driver's checks before a job: against the plain route, and of rows that affect each other.

What they have scored becomes the reference that each worker must reproduce.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from ...checks import probes
from ...checks.comparing import TOLERANCE, Answers
from ...checks.neighbours import Dependence, Finding, examine
from ...checks.reference import Reference
from ...core.columns.table import TABLE, Table, table_in
from ...core.errors import ConfigError, ContractError, OutageError
from ...core.tensors import Specs, Tensors, TensorSpec, as_batch_of_one
from ...models.base import Placement, Recipe
from ...models.libraries import environment
from ...models.loaded import load_model
from ...models.outages import suppress_refusals
from ...reading.blocks import Block
from ...scoring.dry_run import DryRun
from ..search import Proven
from .converting import fitted_parts
from .tables import MOST_NULL_COLUMNS, like_to_pandas, read_by_code, without_mixing_nulls

_QUICK_SECONDS = 0.01
_MOST_PARTS = 4
_REFERENCE_BYTES = 2**14
"""The reference travels with every task, so it holds more than one row only within this size."""
_BETWEEN_MACHINES, _IN_HALF_PRECISION = 1e-3, 0.1
_TO_GO_ON = (
    "To score each row alone, pass batch_size=1. If it is meant so, pass zs.Model(model, deterministic=False)"
)

Case = tuple[Tensors, Answers]
"""A batch that the model accepts, with its answers."""


def checked(
    proven: Proven, run: DryRun, recipe: Recipe, libraries: Sequence[str], known_to_mix: bool
) -> Proven:
    """With what the checks have found. Raises where the model would give wrong answers."""
    if (spec := table_in(proven.signature.inputs)) is not None and proven.table is not None:
        spec = like_to_pandas(run, spec, proven.table)
        proven = proven.with_signature(inputs={TABLE: without_mixing_nulls(run, spec, proven.table)})
    trial = _Trial(run, proven)
    if not (cases := trial.cases()):
        return proven
    finding = Finding() if known_to_mix else trial.neighbours(*cases[0])
    if known_to_mix or finding.dependences:
        for each in finding.dependences[:1]:
            _report_mixing(run, recipe, f"the row {probes.shown_row(cases[0][0], each.row)} {each}")
        proven = proven.with_signature(max_batch=1)
    elif finding.rounding == math.inf:
        warnings.warn(
            "the model is random: it gave the same batch different results. If it should not be, look for "
            "dropout that stays on, or state that it keeps between calls",
            stacklevel=2,
        )
    proven = proven.with_signature(rounding=finding.rounding, refuses_sparse=trial.tells_sparse_from_dense())
    if finding.rounding == math.inf:
        return proven
    trial.compare_with_own_object(recipe, *cases[0])
    return replace(proven, reference=trial.reference(cases, finding.rounding, libraries))


def rescored(proven: Proven, run: DryRun) -> tuple[Reference | None, bool]:
    """The reference with the answers that the model gives now, and whether they are still the same."""
    if (old := proven.reference) is None:
        return None, False
    cases, is_same = [], True
    for batch, before in old.cases:
        now = run.answers_if_any(proven.signature.inputs, batch, proven.signature.min_batch)
        is_same &= now is not None and bool(before.gaps(now).max() <= old.tolerance)
        cases += [] if now is None else [(batch, now)]
    return old.with_cases(cases), is_same


@dataclass
class _Trial:
    run: DryRun
    proven: Proven

    @property
    def _specs(self) -> Specs:
        return self.proven.signature.inputs

    @property
    def _is_quick(self) -> bool:
        return self.proven.signature.seconds < _QUICK_SECONDS

    def _answers(
        self, batch: Tensors, run: DryRun | None = None, specs: Specs | None = None
    ) -> Answers | None:
        return (run or self.run).answers_if_any(specs or self._specs, batch, self.proven.signature.min_batch)

    def cases(self) -> list[Case]:
        """The first holds different rows of one shape."""
        spec, table = table_in(self._specs), self.proven.table
        if spec is not None and table is not None:
            parts = sorted(fitted_parts(table, spec), key=len, reverse=True)[:_MOST_PARTS]
            batches = [part.tensors for part in parts] or [self.proven.instance]
        else:
            batches = [_joined(self._own_rows())]
        most = self.run.most_at_once(self.proven.instance)
        batches[0] = self._with_variants(batches[0])
        found = (self._accepted({name: tensor[:most] for name, tensor in batch.items()}) for batch in batches)
        return list(filter(None, found)) or list(filter(None, [self._accepted(self.proven.instance)]))

    def _own_rows(self) -> list[Tensors]:
        """A few of the commonest shape, spread over the sample."""
        by_kind: dict[object, list[Tensors]] = {}
        for row in self.proven.rows:
            by_kind.setdefault(_block(row).kind, []).append(row)
        rows = max(by_kind.values(), key=len, default=[self.proven.instance])
        return rows[:: max(len(rows) // 4, 1)][: 4 if self._is_quick else 2]

    def _with_variants(self, batch: Tensors) -> Tensors:
        """In case the job's rows are all alike."""
        first = probes.rows_of(batch, [0])
        if len(_block(batch)) > 16 or self.run.most_at_once(first) == 1:
            return batch
        scales = (1.0, 4.0, 0.25) if self._is_quick or table_in(self._specs) else (4.0,)
        variants = [probes.varied(first, scale, seed) for seed, scale in enumerate(scales)]
        return _joined([batch, *(each for each in variants if _block(each).kind == _block(batch).kind)])

    def _accepted(self, batch: Tensors) -> Case | None:
        if (answers := self._answers(batch)) is not None:
            return batch, answers
        rows, _ = probes.sorted_out(
            lambda some: self._answers(probes.rows_of(batch, some)) is not None, len(_block(batch))
        )
        for some in (rows, rows[:1]) if len(rows) else ():
            try:
                part = probes.rows_of(batch, some)
                return part, self.run.answers(self._specs, part, self.proven.signature.min_batch)
            except (ContractError, OutageError):
                raise
            except Exception:  # A model that takes no batches gets its rows alone.
                continue
        return None

    def neighbours(self, batch: Tensors, together: Answers) -> Finding:
        count = len(together)
        # The larger part of a large batch is left out, so that its mean and its median change too.
        reordered = np.roll(np.arange(count), -1) if count <= 8 else np.arange(count)[::-3]
        alone = list(range(min(count, 7 if count <= 8 else 3))) if count > 1 else []
        finding = examine(lambda rows: self._answers(probes.rows_of(batch, rows)), together, reordered, alone)
        if finding.dependences or finding.rounding == math.inf or not self._is_quick or TABLE in self._specs:
            return finding
        # A NaN shows the faintest mixing. It gets its own batch, since it can also hide the plainest.
        first = probes.rows_of(batch, [0])
        if count > 1 and any(tensor.dtype.kind == "f" for tensor in first.values()):
            beside_nan, beside_itself = (
                self._answers(_joined([first, other])) for other in (probes.varied(first, math.nan), first)
            )
            if beside_nan and beside_itself and beside_itself.gaps(beside_nan)[0] == math.inf:
                return Finding((Dependence(0, beside_nan.shown(0), beside_itself.shown(0), True),))
        return finding

    def compare_with_own_object(self, recipe: Any, batch: Tensors, ours: Answers) -> None:
        """A Scorer runs a copy of the user's model, and a copy can lose something."""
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
                f"{probes.shown_row(batch, row)} gets {ours.shown(row)}, and the model gives {plain.shown(row)}. "
                "Something in it does not survive copy.deepcopy, so look for a __getstate__ or a cache. Or pass "
                "a function that loads the model from its file and calls it"
            )

    def _answers_of(self, recipe: Any, batch: Tensors, copied: bool) -> Answers | None:
        with suppress_refusals():
            if (other := recipe.plain_route(copied)) is not None:
                model = load_model(other, Placement())
                try:
                    return self._answers(batch, replace(self.run, model=model))
                finally:
                    model.close()
        return None

    def tells_sparse_from_dense(self) -> bool:
        """Whether it matters if the zeros that a sparse vector leaves out are given to the model."""
        if (
            not self.proven.signature.refuses_sparse
            or self.run.info.key_columns
            or not self.run.info.kept_dtypes
        ):
            return self.proven.signature.refuses_sparse
        ((name, spec),) = self._specs.items()
        zeros = as_batch_of_one(probes.made_up(self._specs, fill=0))
        dense = self._answers(zeros)
        sparse = self._answers(zeros, specs={name: TensorSpec(spec.dtype, spec.shape, sparse=True)})
        return dense is not None and sparse is not None

    def reference(self, cases: Sequence[Case], rounding: float, libraries: Sequence[str]) -> Reference | None:
        if self.run.info.model_per_key:  # A worker loads only the members that its rows need.
            return None
        kept = []
        for batch, answers in (*cases, *self._with_nulls(cases[0][0])):
            each = (_block(batch).nbytes + answers.predictions.nbytes) / len(answers)
            count = max(int(_REFERENCE_BYTES / len(cases) / max(each, 1)), 1) if self._is_quick else 1
            count = len(answers) if TABLE in self._specs and len(answers) <= MOST_NULL_COLUMNS else count
            # A worker repeats the very batch, since another shape would round in another way.
            batch = probes.rows_of(batch, np.arange(min(count, len(answers))))
            if (again := answers if count >= len(answers) else self._answers(batch)) is not None:
                kept.append((batch, again[np.arange(len(again))]))
        is_coarse = self.run.info.is_half_precision
        least = _IN_HALF_PRECISION if is_coarse else TOLERANCE if TABLE in self._specs else _BETWEEN_MACHINES
        has_firm_labels = not is_coarse and rounding < 1
        return Reference(
            tuple(kept),
            max(least, 10 * rounding),
            has_firm_labels,
            self.run.output_type,
            environment(libraries),
        )

    def _with_nulls(self, batch: Tensors) -> Iterator[Case]:
        """Libraries differ most in what they make of a null, and users' code meets that."""
        if (spec := table_in(self._specs)) is not None:
            row = cast(Table, batch[TABLE])[:1]
            nullable = {each.name for each in spec.columns if each.nullable}
            names = [name for name in read_by_code(spec, row) if name in nullable]
            if names:
                with_nulls = Table.joined([probes.with_null(row, name, 0) for name in names])
                parts = sorted(fitted_parts(with_nulls, spec), key=len, reverse=True)[:1]
                yield from filter(None, (self._accepted(part.tensors) for part in parts))


def _block(batch: Tensors) -> Block:
    return Block.of_rows(np.arange(len(next(iter(batch.values())))), batch)


def _joined(batches: Sequence[Tensors]) -> Tensors:
    return Block.join(list(map(_block, batches))).tensors


def _report_mixing(run: DryRun, recipe: Recipe, evidence: str) -> None:
    """A row alone is the plain route of a function or a module. An estimator's is the whole table at once."""
    found = f"the model mixes rows: {evidence}. The likely cause is {_likely_cause(recipe)}"
    if run.info.takes_missing and not run.steps.preprocess:
        raise ConfigError(
            f"the model mixes rows: {evidence}. Look for a step that learns from the rows that it is given, as "
            "get_dummies, a mean, a rank or to_datetime without a format do, and give it fixed or fitted values. "
            "Only if a row's answer by itself is the right one, pass batch_size=1"
        )
    if run.batch_size:
        raise ConfigError(f"{found}. {_TO_GO_ON}")
    warnings.warn(f"{found}. It is scored one row at a time, which is slower", stacklevel=2)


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
