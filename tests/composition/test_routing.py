import json
import os
import pickle
import shutil

import numpy as np
import pytest
import torch
from pyarrow.fs import LocalFileSystem, SubTreeFileSystem

import zoo_spark_serving as zs
from tests.composition.parts import ROWS, Squeezing, alone, constant, failing_on, predictions, versions
from tests.nets import assert_close, messages, mlp, zoo_json
from zoo_spark_serving.models.base import ModelInfo, Placement
from zoo_spark_serving.models.pickling import Pickled, unpickle
from zoo_spark_serving.processing import Argmax
from zoo_spark_serving.storage import remote
from zoo_spark_serving.storage.remote import ArrowLocation

USERS = {"x": np.ones(4000), "user": np.arange(4000)}


def arms(weights, data=USERS, key="user", **options):
    split = zs.Split({"a": constant(0.0), "b": constant(1.0)}, weights, key=key, **options)
    return np.array(versions(zs.Scorer(split).predict(data)))


def test_a_split_keeps_its_shares_and_a_growing_canary_keeps_its_users():
    small, large = arms([95, 5]) == "b", arms([0.7, 0.3]) == "b"
    assert small.mean() == pytest.approx(0.05, abs=0.015) and large.mean() == pytest.approx(0.3, abs=0.03)
    assert large[small].all()
    assert set(arms([1, 0])) == {"a"} and set(arms([0, 1])) == {"b"}
    assert (arms(None) == arms(None, salt="other")).mean() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("values", [np.arange(2000.0), [f"text {n}" for n in range(2000)]])
def test_without_a_key_the_inputs_decide(values):
    chosen = arms([3, 1], values, None)
    assert (chosen == "b").mean() == pytest.approx(0.25, abs=0.04)
    assert list(arms([3, 1], values[:100][::-1], None)) == list(chosen[:100][::-1])


def test_each_row_gets_the_answer_of_the_model_that_it_names():
    models = {"old": mlp(), "double": mlp(seed=1).double(), "squeezing": Squeezing()}
    expected = {"old": alone(mlp()), "double": alone(mlp(seed=1)), "squeezing": alone(mlp(seed=5))}
    scorer = zs.Scorer(zs.Split(models, key="user"), batch_size=3)
    table = scorer.predict({"x": ROWS, "user": [*map(str, range(11)), None]})
    assert set(versions(table)[:11]) == set(models)
    assert_close(
        predictions(table)[:11], [expected[name][row] for row, name in enumerate(versions(table)[:11])]
    )
    assert "expected a key to split on in column 'user', got null" in messages(table)[11]


def test_a_request_whose_instances_part_ways_names_every_model():
    split = zs.Split({"a": constant(0.0), "b": constant(1.0)}, key=None)
    table = zs.Scorer(split).predict([zoo_json(*range(20))], many=True)
    assert sorted(versions(table)[0].split(",")) == ["a", "b"]


def test_a_branch_without_traffic_must_agree_too():
    split = zs.Split({"a": mlp(), "b": mlp(outputs=2)}, [1, 0], key="user")
    with pytest.raises(zs.ModelError, match="member 'b' gives size 2 on axis 1, but member 'a' gives size 3"):
        zs.Scorer(split).predict({"x": ROWS, "user": range(12)})


def test_nested_splits_on_one_key_need_their_own_salts():
    inner = {"p": constant(1.0), "q": constant(2.0)}
    with pytest.raises(zs.ConfigError, match="another salt"):
        zs.Split([zs.Ensemble([zs.Split(inner, key="user")]), abs], key="user")
    outer = zs.Split({"new": zs.Split(inner, key="user", salt="inner"), "old": constant(0.0)}, key="user")
    table = zs.Scorer(outer).predict(USERS)
    assert set(zip(versions(table), predictions(table), strict=True)) == {
        ("new/p", 1),
        ("new/q", 2),
        ("old", 0),
    }
    assert versions(table).count("new/p") == pytest.approx(1000, abs=120)


class Logged:
    """A recipe that notes each load."""

    def __init__(self, value, log):
        self.value, self.log = value, log

    def describe(self):
        return ModelInfo()

    def load(self, placement):
        self.log.append(self.value)
        return lambda batch: np.full(len(next(iter(batch.values()))), self.value)


def test_models_per_key_load_when_needed_and_only_so_many_stay():
    log = []
    scorer = zs.Scorer(
        zs.PerKey({n: Logged(n, log) for n in range(9)}, key="tenant", max_loaded=2), example=1.0
    )
    assert log == []

    def loads_for(*tenants):
        log.clear()
        assert predictions(scorer.predict({"x": [1.0] * len(tenants), "tenant": tenants})) == list(tenants)
        return log

    assert loads_for(5) == [0, 1, 5]  # the dry run tries the first two
    assert loads_for(5, 6, 5) == [6]
    assert loads_for(6, 5) == []
    assert loads_for(7, 8) == [7, 8] and loads_for(5) == [5]


def test_interleaved_keys_do_not_reload_for_every_batch():
    log = []
    model = zs.PerKey({n: Logged(n, log) for n in range(4)}, key="tenant", max_loaded=1)
    table = zs.Scorer(model, batch_size=4).predict({"x": np.ones(32), "tenant": np.arange(32) % 4})
    assert predictions(table) == [0, 1, 2, 3] * 8 and log == [0, 1, 2, 3]


@pytest.fixture(scope="module")
def tenants(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    for name, model in {"models/acme": mlp(), "outside": mlp(seed=2)}.items():
        zs.Scorer(model, example=ROWS[0]).save(root / name)
    torch.export.save(
        torch.export.export(mlp(outputs=2, seed=1), (torch.zeros(2, 4),)), root / "models/b.v1.pt2"
    )
    (root / "models/README.md").write_text("notes")
    return root


def test_a_folder_of_models_and_keys_that_name_none(tenants):
    keys = ["acme", "b.v1", "acme", "../outside", str(tenants / "outside"), "acme/", "", None, "README.md"]
    table = zs.Scorer(zs.PerKey(tenants / "models", key="t")).predict({"x": ROWS[:9], "t": keys})
    assert_close(predictions(table)[0:3:2], alone(mlp())[0:3:2])
    assert_close(predictions(table)[1], alone(mlp(outputs=2, seed=1))[1])
    assert versions(table)[:3] == keys[:3]
    for key, message in zip(keys[3:], messages(table)[3:], strict=True):
        assert message.endswith(f"there is no model for t {'null' if key is None else repr(key[:100])}")


def test_a_broken_model_fails_the_job_once_its_key_comes(tenants, tmp_path):
    (tmp_path / "bad.pt2").write_bytes(b"PK cut short")
    scorer = zs.Scorer(zs.PerKey({"a": tenants / "outside", "b": tmp_path / "bad.pt2"}, key="t"))
    assert messages(scorer.predict({"x": ROWS[:1], "t": ["a"]})) == [None]
    with pytest.raises(zs.ModelError, match=r"the model for t 'b' could not be opened here: .*damaged"):
        scorer.predict({"x": ROWS[:1], "t": ["b"]})


def test_changed_files_are_another_model_to_the_workers(tenants, tmp_path):
    def digest():
        return Pickled(zs.PerKey(tmp_path / "models", key="t"), "").digest

    shutil.copytree(tenants / "models", tmp_path / "models")
    before = digest()
    os.utime(file := tmp_path / "models/b.v1.pt2", ns=(1, 1))
    assert digest() == before
    file.write_bytes(file.read_bytes()[::-1])
    assert digest() != before


@pytest.mark.parametrize(
    ("where", "message"),
    [("outside", "is one saved model"), ("nothing", "cannot list")],
)
def test_not_a_folder_of_models(tenants, where, message):
    with pytest.raises(zs.ConfigError, match=message):
        zs.PerKey(tenants / where, key="t")


def test_models_per_key_in_a_store(tenants, monkeypatch):
    store = SubTreeFileSystem(str(tenants), LocalFileSystem())
    monkeypatch.setattr(remote, "_session_with_jvm", lambda: None)
    monkeypatch.setattr(ArrowLocation, "of", lambda uri: ArrowLocation(store, uri.partition("://")[2]))
    table = zs.Scorer(zs.PerKey("store://models", key="t")).predict(
        {"x": ROWS[:2], "t": ["acme", "README.md"]}
    )
    assert_close(predictions(table)[0], alone(mlp())[0])
    assert "there is no model" in messages(table)[1]
    assert_close(predictions(zs.Scorer(zs.Ensemble(["store://outside"])).predict(ROWS)), alone(mlp(seed=2)))


def shadows(table):
    return table["shadow"].to_pylist()


def test_a_shadow_answers_beside_the_main_model_through_the_same_steps():
    main, other = mlp(), mlp(seed=1)
    table = zs.Scorer(zs.Shadow(main, other), postprocess=Argmax()).predict([*ROWS, None])
    assert predictions(table) == [*alone(main).argmax(1), None]
    assert shadows(table) == [*({"prediction": best, "error": None} for best in alone(other).argmax(1)), None]


def test_a_shadows_bad_row_is_its_own():
    requests = [zoo_json(1.0, 13.0, 2.0), zoo_json(7.0)]
    with_shadow = zs.Scorer(zs.Shadow(failing_on(7), failing_on(13, 2)), example=1.0)
    table = with_shadow.predict(requests, many=True, reply="auto")
    assert predictions(table) == [[1, 13, 2], None]
    assert [(each["prediction"], each["error"]) for each in shadows(table)[0]] == [
        (2, None), (None, "ValueError: no 13"), (4, None),
    ]  # fmt: skip
    without = zs.Scorer(failing_on(7), example=1.0).predict(requests, many=True, reply="auto")
    assert json.loads(table["reply"][0].as_py()) == json.loads(without["reply"][0].as_py())


def raising(error):
    def model(x):
        raise error

    return model


class Unloadable(Logged):
    def load(self, placement):
        self.log.append(placement.device)
        raise OSError("no such disk")


@pytest.mark.parametrize(
    ("shadow", "message"),
    [
        (raising(MemoryError()), "out of memory"),
        (raising(ImportError("no scipy")), "no scipy"),
        (raising(RuntimeError("CUDA error: assert")), "CUDA error"),
        (lambda x: np.zeros(9), "first axis must be the batch"),
        (constant("text"), "expected a prediction of type"),
        (lambda a, b: a, "expected the inputs"),
        (zs.Scorer(abs, inputs={"x": zs.TensorSpec("int8", (9,))}), "expected shape [9]"),
        (Unloadable(0, []), "no such disk"),
    ],
)
def test_nothing_that_a_shadow_does_touches_the_main_answer(shadow, message):
    table = zs.Scorer(zs.Shadow(mlp(), shadow), on_error="fail").predict(ROWS)
    assert_close(predictions(table), alone(mlp()))
    assert all(message in each["error"] and each["prediction"] is None for each in shadows(table))


def test_a_shadow_is_tried_once_and_off_the_gpu():
    shadow = Unloadable(0, [])
    predict = zs.Shadow(Logged(1, []), shadow).load(Placement("cuda:0"))
    assert [list(predict({"x": np.ones(2)}).outputs) for _ in range(2)] == [[1, 1]] * 2
    assert shadow.log == ["cpu"]


def test_a_shadow_that_does_not_unpickle_on_the_worker():
    class Missing(Logged):
        def __reduce__(self):
            return pickle.loads, (b"cno_such_package\nModel\n.",)

    arrived = unpickle(Pickled(zs.Shadow(mlp(), Missing(0, [])), "").to_bytes())
    table = zs.Scorer(arrived).predict(ROWS)
    assert_close(predictions(table), alone(mlp()))
    assert "no_such_package" in shadows(table)[0]["error"]


def test_a_shadow_inside_a_router_covers_that_branch():
    shadowed = zs.Scorer(zs.Shadow(lambda x: x, lambda x: -x), postprocess=lambda y: y + 0.5)
    model = zs.PerKey({"eu": zs.Ensemble([shadowed], quorum=1), "us": lambda x: 10 * x}, key="region")
    table = zs.Scorer(model).predict({"x": [1.0, 2, 3], "region": ["eu", "us", "eu"]})
    assert predictions(table) == [1.5, 20, 3.5]
    assert [each and each["prediction"] for each in shadows(table)] == [-0.5, None, -2.5]
    with pytest.raises(zs.ConfigError, match="one shadow"):
        zs.Shadow(model, abs)


def test_shadows_in_two_branches_may_differ_until_the_outer_step():
    branches = {
        key: zs.Shadow(constant([1.0, 0.0]), constant(scores))
        for key, scores in (("eu", [0.0, 1.0]), ("us", [0.0, 0.0, 1.0]))
    }
    model = zs.PerKey({**branches, "none": constant([1.0, 0.0])}, key="region")
    rows = {"x": [1.0, 2, 3, 4], "region": ["us", "none", "eu", "us"]}
    table = zs.Scorer(model, postprocess=Argmax()).predict(rows)
    assert [each and each["prediction"] for each in shadows(table)] == [2, None, 1, 2]


@pytest.mark.parametrize("compose", [lambda both: zs.Shadow(*both), lambda both: zs.Ensemble(both, quorum=1)])
def test_a_costly_member_that_raises_gets_no_row_twice(compose):
    sent = []

    def fails(x):
        sent.extend(x.tolist())
        raise ValueError("refused")

    both = [zs.Model(each, costly=True, output_type="double") for each in (lambda x: x, fails)]
    model = zs.Model(compose(both), output_type="double")
    table = zs.Scorer(model, inputs={"x": zs.TensorSpec("float64")}, batch_size=4).predict([1.0, 2, 3, 4])
    assert predictions(table) == sent == [1, 2, 3, 4]
