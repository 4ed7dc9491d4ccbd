"""A Scorer pickles as its arguments, and its copy gives its answers."""

import copy
import pickle
import pickletools
import shutil

import cloudpickle
import numpy as np
import pandas as pd
import pytest

import zoo_spark_serving as zs
from tests.nets import mlp, plain
from zoo_spark_serving.models import pickling

pytestmark = pytest.mark.filterwarnings("ignore:.*trust=True")

COPIERS = {
    "ours": lambda scorer: pickling.loads(pickling.dumps(scorer, "it")),
    "cloudpickle": lambda scorer: pickle.loads(cloudpickle.dumps(scorer)),
    "deepcopy": copy.deepcopy,
    "twice": lambda scorer: copy.deepcopy(copy.deepcopy(scorer)),
}


@pytest.fixture(params=COPIERS)
def copied(request):
    return COPIERS[request.param]


def answers(scorer, rows):
    return scorer.predict(rows)["prediction"].to_pylist()


def asking(inner):
    return lambda x: np.array(inner.predict(x)["prediction"].to_pylist())


@pytest.mark.long
def test_the_pickle_names_nothing_of_the_planner():
    scorer = zs.Scorer(mlp(), engine="onnx", timeout=30)
    scorer.predict([[1.0, 2.0, 3.0, 4.0]])
    words = [word for _, word, _ in pickletools.genops(pickling.dumps(scorer, "it")) if isinstance(word, str)]
    parts = {word.split(".")[1] for word in words if word.startswith("zoo_spark_serving.")}
    assert parts == {"scorer", "models", "core"}


def test_the_arguments_hold(copied, tmp_path):
    (tmp_path / "row").write_text("[1.9, 2.9]")
    scorer = zs.Scorer(
        lambda x: x * 2, inputs={"x": zs.TensorSpec("float32", [2])}, postprocess=lambda y: y + 1,
        allowed_root=tmp_path, on_error="fail", limits=zs.Limits(max_payload_bytes=20),
    )  # fmt: skip
    scorer.owner = "risk team"
    again = copied(scorer)
    assert answers(again, ["row"]) == [pytest.approx([4.8, 6.8])]
    assert repr(again) == repr(scorer) and again.owner == "risk team"
    (tmp_path / "long").write_text("[1.9000000000000, 2.9]")
    with pytest.raises(zs.BadRowsError, match="max_payload_bytes"):
        again.predict(["long"])


def test_the_signature_holds_for_a_model_that_refuses_made_up_rows(copied):
    def double_large(x):
        assert (x > 100).all()
        return x * 2

    scorer = zs.Scorer(double_large)
    scorer.predict([[101.0, 102.0]])
    again = copied(scorer)
    assert answers(again, [None]) == [None]
    assert "inputs='x: float64[?]'" in repr(again)
    assert answers(again, [[300.0]]) == [[600]]


def test_the_order_of_names_holds(copied):
    scorer = zs.Scorer(lambda x, y: x - y)
    assert answers(scorer, [zs.encode({"price": 10, "cost": 3}, "zoo-json")]) == [7]
    assert answers(copied(scorer), ['{"cost": 3, "price": 10}']) == [7]


def test_a_model_that_was_seen_to_mix_rows_is_still_scored_row_by_row(copied):
    scorer = zs.Scorer(lambda x: x - x.mean(0) if (x > 1e6).any() else x - x.mean(0) * (x.sum() == 12))
    with pytest.warns(UserWarning, match="mixes rows"):
        scorer.predict([1e7, 2e7, 4e7])
    assert answers(copied(scorer), [5.0, 7.0]) == [5, 7]


def test_a_tables_columns_hold_and_its_rows_stay_behind(copied):
    scorer = zs.Scorer(zs.Model(lambda table: table.town.str.len(), takes="table"))
    scorer.predict(pd.DataFrame({"town": [f"town-{number}" for number in range(50)]}))
    assert "(town string)" in repr(copied(scorer))
    assert cloudpickle.dumps(scorer).count(b"town-") <= 1


@pytest.mark.long
def test_a_function_keeps_a_scorer_whose_folder_has_gone(tmp_path, spark):
    rows = [[1.0, 2.0, 3.0, 4.0], [0.0, -1.0, 0.5, 2.0]]
    zs.Scorer(mlp(), example=rows[0]).save(tmp_path / "inner")
    outer = zs.Scorer(asking(zs.Scorer(tmp_path / "inner")), example=rows[0])
    shutil.rmtree(tmp_path / "inner")
    outer.save(tmp_path / "outer")
    opened, expected = zs.Scorer(tmp_path / "outer", trust=True), [plain(mlp(), row) for row in rows]
    assert np.allclose(answers(opened, rows), expected)
    scored = opened.transform(spark.createDataFrame([(row,) for row in rows], "x array<double>"), "x")
    assert np.allclose([row.prediction for row in scored.collect()], expected)


def test_a_step_may_refer_to_its_own_scorer(copied):
    scorer = zs.Scorer(lambda x: x * scorer.factor)
    scorer.factor = 3
    assert answers(copied(scorer), [2.0]) == [6]


def test_a_later_format_is_refused():
    state = zs.Scorer(abs).__getstate__() | {"format_version": 2}
    with pytest.raises(zs.ConfigError, match=r"pickled in format 2.*upgrade"):
        zs.Scorer.__new__(zs.Scorer).__setstate__(state)
