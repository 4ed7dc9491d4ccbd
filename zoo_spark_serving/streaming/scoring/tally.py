"""What is counted of some messages: in the worker for each slice, and added up on the driver."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from ...core.columns.reading import is_list, lengths_of
from ...core.tally import PHASES, STAGES, Tally

COLUMN = "_tally"
"""Among the results. It is set in the first row of each slice."""

METRICS = {
    **dict.fromkeys(["rows", *(f"errors_{stage}" for stage in STAGES), "not_finite"], pa.int64()),
    **dict.fromkeys((f"{phase}_seconds" for phase in PHASES), pa.float64()),
}
"""What a query's progress shows."""
TYPE = pa.struct({**METRICS, "json": pa.string()})
"""The whole tally is in ``json``, since Spark generates code for each aggregate in every task."""


def metrics_of(tally: Tally) -> dict[str, Any]:
    values = {"rows": tally.rows, **{f"errors_{stage}": tally.by_stage[stage] for stage in STAGES}}
    return {name: values.get(name, tally.counts[name]) for name in METRICS}


def tally_column(tally: Tally) -> pa.Array:
    first = pa.array([metrics_of(tally) | {"json": tally.to_json()}], TYPE)
    return pa.concat_arrays([first, pa.nulls(tally.rows - 1, TYPE)])


def tally_of(results: Mapping[str, pa.Array]) -> Tally:
    """Counts one slice. For events, ``counts`` also has their number and how many lacked each field."""
    timings, error = results["timings"][0].as_py(), results["error"]
    counts = {f"{phase}_seconds": timings[phase] for phase in PHASES}
    counts["not_finite"] = int(_is_not_finite(results["prediction"]).sum())
    if "absent" in results:
        counts["events"], *absent = results["absent"][0].as_py()
        counts |= {f"absent_{position}": count for position, count in enumerate(absent)}
    errors = zip(*(part.to_pylist() for part in error.drop_null().flatten()), strict=True)
    return Tally.of(len(error), errors, **counts)


def _is_not_finite(array: pa.Array) -> np.ndarray:
    """Whether each row holds a NaN or an infinity."""
    found = np.zeros(len(array), bool)
    if pa.types.is_floating(array.type):
        return ~np.isfinite(array.fill_null(0).to_numpy(zero_copy_only=False))
    if pa.types.is_struct(array.type):
        for field in array.flatten():
            found |= _is_not_finite(field)
    elif is_list(array.type) and (inner := _is_not_finite(array.flatten())).any():
        found[np.repeat(np.arange(len(array)), lengths_of(array))[inner]] = True
    return found
