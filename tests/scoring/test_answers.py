"""A model's Answer carries errors and extra columns, and a Tally counts what happened."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import zoo_spark_serving as zs
from zoo_spark_serving.core.tally import STAGES, Tally, too_many_bad_rows
from zoo_spark_serving.models.base import Answer, ModelInfo, Placement
from zoo_spark_serving.reading.base import InputColumns
from zoo_spark_serving.scorer import planner_of
from zoo_spark_serving.scoring.pipeline import Pipeline

INPUTS = {"x": zs.TensorSpec("float64")}
VALUES, CALLS = [1.0, -2.0, 3.0, 4.0], []


@dataclass(frozen=True)
class Metered:
    """Doubles a number, refuses a negative one, and adds the column ``usage``."""

    min_batch: int = 1

    def describe(self):
        return ModelInfo(inputs=INPUTS, min_batch=self.min_batch, extras=(pa.field("usage", pa.int64()),))

    def load(self, placement):
        def predict(batch):
            CALLS.append((x := batch["x"]).tolist())
            errors = ["it is\nnegative" if each < 0 else None for each in x]
            return Answer(x * 2, extras={"usage": pa.array((x * 10).astype(np.int64))}, errors=errors)

        return predict


@pytest.mark.parametrize("options", [{}, {"isolate": True}, {"postprocess": np.abs}])
@pytest.mark.parametrize("min_batch", [1, 8])
def test_errors_and_extras_reach_their_rows(options, min_batch):
    assert zs.Scorer(Metered(min_batch), **options).predict(VALUES).drop_columns(
        "model_version"
    ).to_pydict() == {
        "prediction": [2, None, 6, 8],
        "error": [None, {"stage": "model", "message": "it is negative"}, None, None],
        "usage": [10, None, 30, 40],
    }


@pytest.mark.parametrize(
    "compose",
    [
        lambda model: zs.Ensemble([model, lambda x: x * 2]),
        lambda model: zs.Shadow(model, lambda x: x),
        lambda model: zs.PerKey({"a": model, "b": lambda x: x * 2}, key="k"),
    ],
)
def test_a_composed_model_passes_them_on(compose):
    model = compose(Metered())
    is_routed = isinstance(model, zs.PerKey)
    scored = zs.Scorer(model).predict({"x": VALUES, "k": list("aaba")} if is_routed else VALUES).to_pydict()
    assert scored["prediction"] == [2, None, 6, 8] and "negative" in scored["error"][1]["message"]
    assert scored["usage"] == [10, None, None if is_routed else 30, 40]


def test_an_error_in_an_answer_costs_no_further_call_and_a_slice_has_its_inputs():
    job = planner_of(zs.Scorer(Metered())).plan(InputColumns("column", ("x",)))
    pipeline = Pipeline(job.plan, job.steps, job.load(Placement()), Placement())
    CALLS.clear()
    (scored,) = pipeline.score([[pa.array(VALUES)]])
    assert [VALUES] == CALLS and scored.inputs[0].to_pylist() == VALUES
    assert scored.results["usage"].to_pylist() == [10, None, 30, 40] and list(scored.failures) == [1]


@given(
    st.lists(
        st.lists(st.tuples(st.sampled_from(STAGES), st.text("abc12", max_size=4)), max_size=40), max_size=6
    )
)
def test_tallies_add_up_in_any_parts_and_keep_an_example_of_each_stage(parts):
    total = Tally.sum(Tally.from_json(Tally.of(len(part) + 1, part, events=2).to_json()) for part in parts)
    stages = Counter(stage for part in parts for stage, _ in part)
    assert (total.answered, total.failed, total.counts["events"]) == (
        len(parts),
        stages.total(),
        2 * len(parts),
    )
    assert total.by_stage == stages and {cause.stage for cause in total.causes} == set(stages)


@given(st.integers(0, 99))
def test_a_rate_allows_exactly_its_share(percent):
    assert too_many_bad_rows(Tally(100, percent), percent / 100) is None
    assert too_many_bad_rows(Tally(100, percent + 1), percent / 100)


def test_a_served_model_that_reports_errors_even_for_the_sample_fails_the_job():
    job = planner_of(zs.Scorer(Metered())).plan(InputColumns("column", ("x",)), is_served=True)

    def score(sample):
        pipeline = Pipeline(
            job.plan, job.steps, job.load(Placement()), Placement(), sample=lambda: {"x": sample}
        )
        return list(pipeline.score([[pa.array([-1.0, -2.0])]]))

    assert len(score(np.ones(1))[0].failures) == 2
    with pytest.raises(zs.ModelError, match="fails even on the sample"):
        score(-np.ones(1))
