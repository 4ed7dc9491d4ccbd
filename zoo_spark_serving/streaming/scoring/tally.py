"""What is counted of some messages: in the worker for each slice, and added up on the driver."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.columns.reading import is_list, lengths_of

COLUMN = "_tally"
"""Among the results. It is set in the first row of each slice."""
INPUT_STAGES = ("decode", "input", "preprocess")
MODEL_STAGES = ("model", "postprocess", "reply", "timeout", "crash")
STAGES = (*INPUT_STAGES, *MODEL_STAGES)
PHASES = ("load", "decode", "model")

METRICS = {
    **dict.fromkeys(["rows", *(f"errors_{stage}" for stage in STAGES), "not_finite"], pa.int64()),
    **dict.fromkeys((f"{phase}_seconds" for phase in PHASES), pa.float64()),
}
"""What a query's progress shows."""
TYPE = pa.struct({**METRICS, "json": pa.string()})
"""The whole tally is in ``json``, since Spark generates code for each aggregate in every task."""


class Tally(dict[str, Any]):
    """The ``METRICS``, an error of each side as an example, and how many ``events`` lacked each field.

    What it lacks is 0.
    """

    def __missing__(self, name: str) -> Any:
        return 0

    @classmethod
    def sum(cls, parts: Iterable[Mapping[str, Any]]) -> Tally:
        total = cls()
        for name, value in (item for part in parts for item in part.items() if item[1] is not None):
            total[name] = value if isinstance(value, str) else total[name] + value
        return total

    @classmethod
    def of_texts(cls, texts: Iterable[str]) -> Tally:
        return cls.sum(map(json.loads, texts))

    def as_column(self) -> pa.Array:
        first = pa.array([{**self, "json": json.dumps(self)}], TYPE)
        return pa.concat_arrays([first, pa.nulls(self["rows"] - 1, TYPE)])

    @property
    def errors(self) -> dict[str, int]:
        return {stage: self[f"errors_{stage}"] for stage in STAGES}

    @property
    def failed(self) -> int:
        return sum(self.errors.values())

    @property
    def answered(self) -> int:
        return self["rows"] - self.failed

    @property
    def failed_in_model(self) -> int:
        return sum(self.errors[stage] for stage in MODEL_STAGES)

    @property
    def reached_model(self) -> int:
        return self.answered + self.failed_in_model


def tally_of(results: Mapping[str, pa.Array]) -> Tally:
    """Of one slice."""
    timings, error = results["timings"][0].as_py(), results["error"]
    tally = Tally(rows=len(error), not_finite=int(_is_not_finite(results["prediction"]).sum()))
    tally |= {f"{phase}_seconds": timings[phase] for phase in PHASES}
    if error.null_count < len(error):
        stages, messages = error.drop_null().flatten()
        for stage, count in reversed(
            Counter(stages.to_pylist()).most_common()
        ):  # The commonest is the example.
            side = "input" if stage in INPUT_STAGES else "model"
            tally[f"errors_{stage}"] = count
            tally[f"{side}_error"] = f"stage {stage!r}: {messages[pc.index(stages, stage).as_py()].as_py()}"
    if "absent" in results:
        tally["events"], *absent = results["absent"][0].as_py()
        tally |= {f"absent_{position}": count for position, count in enumerate(absent)}
    return tally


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
