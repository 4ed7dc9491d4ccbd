"""The planner's last step: choosing how a job's model and its image steps run.

This file makes the batches on which ``engines/`` compares engines. With a ``tolerance`` it first decides whether
images may be resized by torch's kernel, and leaves the rest of the tolerance to the engine.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace

import pyarrow as pa

from ..checks import probes
from ..core.columns.table import Table, table_in
from ..core.tensors import STRING, Tensors, TensorSpec
from ..engines.base import Choice, Trials, copied
from ..engines.choice import EngineOptions, choose_engine
from ..engines.comparing import Accuracy, Allowance
from ..models.base import KeptChoice, Package, Step
from ..models.blame import suppress_refusals
from ..processing import TorchResize, chain
from ..processing.steps import parts_of
from ..reading.base import MEMORY_BUDGET
from ..scoring.dry_run import DryRun
from ..scoring.plan import Settings
from .checking import by_kind, joined
from .search import TestedSignature

_FREE_SIZES = ((32, 0), (7, 4), (65, 3), (1, 0))
"""For each made-up batch: the size of the first free axis, and how much longer each further one is."""
_TIMED_SECONDS = 0.1
"""Engines are timed on a batch that takes about this long."""
_SAMPLE_BATCH = 4
_SHARE_FOR_RESIZING = 1 / 3
"""The quicker resize may use this much of a tolerance. A lower precision gains more, so it gets the most."""


def engine_for(
    package: Package, settings: Settings, run: DryRun, tested: TestedSignature, sample: Sequence[Tensors]
) -> Choice:
    """``sample`` holds the job's rows on which a tolerance is judged, if there are enough."""
    options, cost = (
        EngineOptions(settings.engine, settings.precision, None, settings.device.startswith("cuda")),
        None,
    )
    if settings.tolerance:
        allowance, kept = Allowance(settings.tolerance), kept_choice(package, settings)
        cost = kept.resize_cost if kept else _cost_of_quick_resizing(run, tested, sample, allowance)
        options = replace(options, allowance=allowance.less(*cost) if cost else allowance, kept=kept)
    if cost:
        run = _resizing_quickly(run)
    choice = choose_engine(package.recipe, options, functools.partial(trials_for, run, tested, sample))
    if not cost:
        may_gain = bool(settings.tolerance and not (sample or options.kept)) and _can_resize_quickly(run)
        return replace(choice, wants_rows=choice.wants_rows or may_gain)
    report = f"{choice.report}. Images are resized by torch, with a relative error of at most {cost[0]:.2g}"
    return replace(choice, report=report, kept=replace(choice.kept or KeptChoice(), resize_cost=cost))


def kept_choice(package: Package, settings: Settings) -> KeptChoice | None:
    """The choice in a saved folder, if it was made under the same settings."""
    saved = package.engine
    return (
        saved.choice
        if saved and (saved.engine, saved.tolerance) == (settings.engine, settings.tolerance)
        else None
    )


def preprocess_under(choice: Choice, preprocess: Step | None) -> Step | None:
    return _with_torch_resize(preprocess) if choice.kept and choice.kept.resize_cost else preprocess


def _with_torch_resize(preprocess: Step | None) -> Step | None:
    return chain(list(map(TorchResize.in_place_of, parts_of(preprocess))))


def _can_resize_quickly(run: DryRun) -> bool:
    return any(TorchResize.in_place_of(step) is not step for step in parts_of(run.steps.preprocess))


def _resizing_quickly(run: DryRun) -> DryRun:
    return replace(run, steps=replace(run.steps, preprocess=_with_torch_resize(run.steps.preprocess)))


def _cost_of_quick_resizing(
    run: DryRun, tested: TestedSignature, sample: Sequence[Tensors], allowance: Allowance
) -> tuple[float, float] | None:
    """The error and the share of changed labels that torch's kernel causes, or None if it is not to be used."""
    if not sample or not _can_resize_quickly(run):
        return None
    quick, specs, cases = _resizing_quickly(run), tested.signature.inputs, []
    for row in sample:
        with suppress_refusals():
            exact, other = (
                probes.resized(each.model_inputs(specs, row)[0].tensors, tested.signature.min_batch)
                for each in (run, quick)
            )
            cases += [(other, run.model(copied(exact)))] if run.is_safe(specs, exact) else []
    with suppress_refusals():
        accuracy = Accuracy.of(run.model, cases)
        share = Allowance(
            allowance.error * _SHARE_FOR_RESIZING, allowance.changed_labels * _SHARE_FOR_RESIZING
        )
        share.require(accuracy, cases)
        return accuracy.worst, accuracy.changed_labels
    return None


def trials_for(run: DryRun, tested: TestedSignature, sample: Sequence[Tensors] = ()) -> Trials:
    """The batches on which another engine must agree with torch: made-up ones, the job's rows, and the ``sample``."""
    signature, specs = tested.signature, tested.signature.inputs
    if any(spec.sparse for spec in specs.values()):
        raise ValueError("it takes sparse tensors")
    if (table := table_in(specs)) and not table.is_for_a_prompt:
        raise ValueError("it takes a table")
    specs = dict.fromkeys(table.names, TensorSpec(STRING)) if table else specs
    by_cost = min(_TIMED_SECONDS / signature.seconds, MEMORY_BUDGET / max(signature.nbytes, 1))
    trials = Trials(run.model, run.batch_size or int(min(max(by_cost, 4), 1024)))
    has_free_axis = any(None in spec.shape or spec.dtype == STRING for spec in specs.values())
    shapes = _FREE_SIZES if has_free_axis else _FREE_SIZES[:1] * 2
    counts = (trials.usual_rows, 1, 2, 3)
    varied = [
        probes.made_up_batch(specs, count, *shape) for count, shape in zip(counts, shapes, strict=False)
    ]
    if table:
        varied = [probes.as_batch(Table({n: pa.array(t) for n, t in batch.items()})) for batch in varied]
    known = [probes.resized(tested.instance, count) for count in (2, 3, 1)]
    trials.made_up = _model_batches(run, tested, [*varied, *known], trials)
    # Each row is doubled, since an older torch exports a model only for batches of two or more.
    trials.own = _model_batches(run, tested, (probes.resized(row, 2) for row in tested.rows), trials)
    # The sample goes in small batches, since padding and dynamic scales make a row's error depend on its neighbours.
    groups = (
        rows[at : at + _SAMPLE_BATCH] for rows in by_kind(sample) for at in range(0, len(rows), _SAMPLE_BATCH)
    )
    trials.sample = _model_batches(run, tested, map(joined, groups), trials)
    return trials


def _model_batches(
    run: DryRun, tested: TestedSignature, rows: Iterable[Tensors], trials: Trials
) -> list[Tensors]:
    """Preprocesses each batch, and keeps those that the model accepts."""
    accepted = []
    for some in rows:
        with suppress_refusals():  # What preprocess refuses would never reach an engine.
            block = run.model_inputs(tested.signature.inputs, some)[0]
            batch = probes.resized(block.tensors, max(len(block), tested.signature.min_batch))
            # A router cannot be called without keys, so its members try the batch later.
            if run.is_safe(tested.signature.inputs, batch) and (run.info.key_columns or trials.accept(batch)):
                accepted.append(batch)
    return accepted
