"""The batches on which the driver compares engines."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ...checks.probes import made_up_batch, resized
from ...core.columns.table import table_in
from ...core.tensors import STRING, Tensors
from ...engines.base import Trials
from ...models.outages import suppress_refusals
from ...reading.blocks import MEMORY_BUDGET
from ...scoring.dry_run import DryRun
from ..search import Proven

_FREE_SIZES = ((32, 0), (7, 4), (65, 3), (1, 0))
"""Each is the size of the first free axis, and how much longer each further one is."""
_TIMED_SECONDS = 0.1
_SAMPLE_BATCH = 4


def trials_for(run: DryRun, proven: Proven, sample: Sequence[Tensors] = ()) -> Trials:
    signature, specs = proven.signature, proven.signature.inputs
    if any(spec.sparse for spec in specs.values()):
        raise ValueError("it takes sparse tensors")
    if table_in(specs):
        raise ValueError("it takes a table")
    by_cost = min(_TIMED_SECONDS / signature.seconds, MEMORY_BUDGET / max(signature.nbytes, 1))
    trials = Trials(run.model, run.batch_size or int(min(max(by_cost, 4), 1024)))
    has_free_axis = any(None in spec.shape or spec.dtype == STRING for spec in specs.values())
    shapes = _FREE_SIZES if has_free_axis else _FREE_SIZES[:1] * 2
    counts = (trials.usual_rows, 1, 2, 3)
    varied = [made_up_batch(specs, count, *shape) for count, shape in zip(counts, shapes, strict=False)]
    known = [resized(proven.instance, count) for count in (2, 3, 1)]
    trials.made_up = _accepted(run, proven, [*varied, *known], trials)
    # Twice over, since an older torch exports for batches of two and more.
    trials.own = _accepted(run, proven, (resized(row, 2) for row in proven.rows), trials)
    trials.sample = _accepted(run, proven, _in_small_batches(sample), trials)
    return trials


def _in_small_batches(rows: Sequence[Tensors]) -> Iterator[Tensors]:
    """Not one by one, since padding and dynamic scales make a row's error depend on its neighbours."""
    by_shape: dict[object, list[Any]] = {}
    for row in rows:
        by_shape.setdefault(tuple(tensor.shape for tensor in row.values()), []).append(row)
    for alike in by_shape.values():
        for start in range(0, len(alike), _SAMPLE_BATCH):
            some = alike[start : start + _SAMPLE_BATCH]
            yield {name: np.concatenate([row[name] for row in some]) for name in some[0]}


def _accepted(run: DryRun, proven: Proven, rows: Iterable[Tensors], trials: Trials) -> list[Tensors]:
    accepted = []
    for some in rows:
        with suppress_refusals():  # what preprocess refuses reaches no engine
            block = run.model_inputs(proven.signature.inputs, some)[0]
            batch = resized(block.tensors, max(len(block), proven.signature.min_batch))
            # A router needs keys, and leaves the trying to its members.
            if run.is_safe(proven.signature.inputs, batch) and (run.info.key_columns or trials.accept(batch)):
                accepted.append(batch)
    return accepted
