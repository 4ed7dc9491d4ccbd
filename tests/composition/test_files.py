"""Saved folders, spec files and Seldon graphs."""

import json

import numpy as np
import pytest
import yaml
from torch import nn

import zoo_spark_serving as zs
from tests.composition.parts import ROWS, alone, predictions, versions
from tests.nets import assert_close, mlp
from zoo_spark_serving.processing import Normalize, Resize, Softmax

DATA = {"x": ROWS, "user": list(range(12)), "tenant": ["../a", "b"] * 6}
A, B = alone(mlp()), alone(mlp(seed=1))


@pytest.mark.long
def test_a_nest_of_modules_is_saved_without_pickles(tmp_path):
    ensemble = zs.Ensemble([mlp(), zs.Scorer(mlp(seed=1).double(), postprocess=Softmax())], weights=[1, 3])
    split = zs.Split({"one": ensemble, "two": zs.Shadow(mlp(seed=2), mlp(seed=3))}, key="user", salt="s")
    scorer = zs.Scorer(zs.PerKey({"../a": split, "b": mlp(seed=4)}, key="tenant"))
    before = scorer.predict(DATA)
    scorer.save(tmp_path / "model")
    after = zs.Scorer(tmp_path / "model").predict(DATA)
    assert set(versions(before)) == {"../a/one", "../a/two", "b"} and after.schema == before.schema
    assert (
        versions(after) == versions(before) and after["shadow"].null_count == before["shadow"].null_count < 12
    )
    assert_close(predictions(after), predictions(before))
    assert [path.name for path in tmp_path.iterdir()] == ["model"] and not list(tmp_path.rglob("*.pkl"))


def test_members_behind_image_steps_are_saved_without_pickles(tmp_path):
    members = [nn.Sequential(nn.Conv2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()) for _ in range(2)]
    scorer = zs.Scorer(zs.Ensemble(members), preprocess=[Resize(8), Normalize()])
    images = [
        np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8) for size in ((9, 30), (20, 9))
    ]
    scorer.save(tmp_path / "model")
    assert_close(
        predictions(zs.Scorer(tmp_path / "model").predict(images)), predictions(scorer.predict(images))
    )


def test_own_code_needs_trust(tmp_path):
    ensemble = zs.Ensemble([lambda x: x, lambda x: 5 * x], lambda outputs: outputs[1] - outputs[0])
    with pytest.warns(UserWarning, match="trust=True to load: member '0'.*combine is Python code") as warned:
        zs.Scorer(ensemble, example=1.0).save(tmp_path / "model")
    assert len(warned) == 1
    with pytest.raises(zs.ConfigError, match=r"member '0'.*trust=True"):
        zs.Scorer(tmp_path / "model")
    assert predictions(zs.Scorer(tmp_path / "model", trust=True).predict([2.0])) == [8]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("specs")
    for name, seed in (("a", 0), ("b", 1)):
        zs.Scorer(mlp(seed=seed), example=ROWS[0]).save(folder / "models" / name)
    return folder


def scorer_of(folder, document, name="model.yaml"):
    (folder / name).write_text(
        document if isinstance(document, str) else yaml.safe_dump(document, sort_keys=False)
    )
    return zs.Scorer(folder / name)


def test_a_spec_file(folder):
    spec = """
    version: 1
    Shadow:
      main:
        Ensemble:
          members: {a: models/a, b: {Scorer: {model: models/b, postprocess: [Sigmoid]}}}
          weights: {a: 3, b: 1}
      shadow:
        PerKey: {members: models, key: tenant}
    """
    table = scorer_of(folder, spec).predict({"x": ROWS[:2], "tenant": ["b", "c"]})
    assert_close(predictions(table), (0.75 * A + 0.25 / (1 + np.exp(-B)))[:2])
    answered, unknown = table["shadow"].to_pylist()
    assert_close(answered["prediction"], B[0])
    assert unknown["error"] == "there is no model for tenant 'c'"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("ensemble: {members: [models/a]}", "did you mean 'Ensemble'"),
        ("Ensemble: {members: [models/a], weight: [1]}", "did you mean 'weights'"),
        ("Ensemble: {members: [models/a], trust: true}", "unknown key 'trust'"),
        ("Ensemble: [models/a]", "arguments by name"),
        ("Ensemble: {members: [model.yaml]}", "a member of itself"),
        ("&top {Ensemble: {members: [*top]}}", "a member of itself"),
        ("Ensemble: {members: {a: models/a, a: models/b}}", "'a' is given twice"),
        ("Split: {members: [models/a]}", "needs the argument 'key'"),
        ("PerKey: {key: country, members: {no: models/a}}", "quote it"),
        ("{version: 2, Ensemble: {}}", "version 2"),
        ("{a: [", "line 1: not valid YAML"),
        ("", "expected a Seldon graph, or one of"),
    ],
)
def test_bad_specs(folder, spec, message):
    with pytest.raises(zs.ConfigError, match=message):
        scorer_of(folder, spec)


def model_node(name, **more):
    return {"name": name, "type": "MODEL", "modelUri": f"models/{name}", **more}


def ab_test(ratio, *children):
    parameters = [{"name": "ratioA", "value": ratio, "type": "FLOAT"}]
    return {
        "name": "ab",
        "implementation": "RANDOM_ABTEST",
        "parameters": parameters,
        "children": list(children),
    }


AVERAGE = {
    "name": "avg", "type": "COMBINER", "implementation": "AVERAGE_COMBINER",
    "children": [model_node("a"), model_node("b", children=[])],
}  # fmt: skip


def test_a_seldon_deployment(folder):
    predictor = {"name": "default", "replicas": 2, "graph": ab_test("0.25", model_node("a"), AVERAGE)}
    deployment = {"apiVersion": "machinelearning.seldon.io/v1", "spec": {"predictors": [predictor]}}
    scorer = scorer_of(folder, json.dumps(deployment), "deployment.json")
    table = scorer.predict(ROWS)
    assert_close(predictions(table), np.where(np.equal(versions(table), "a")[:, None], A, (A + B) / 2))
    chosen = versions(scorer.predict(np.random.default_rng(1).standard_normal((2000, 4))))
    assert set(chosen) == {"a", "avg"} and chosen.count("a") == pytest.approx(500, abs=70)

    by_user = scorer_of(folder, "Seldon: {graph: deployment.json, key: user}")
    assert len(set(versions(by_user.predict({"x": ROWS, "user": ["same"] * 12})))) == 1


def test_a_seldon_deployment_among_other_resources(folder):
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "seldon"}}
    service = {"apiVersion": "v1", "kind": "Service", "spec": {"ports": []}}
    deployment = {"kind": "SeldonDeployment", "spec": {"predictors": [{"name": "p", "graph": AVERAGE}]}}
    manifest = yaml.safe_dump_all([namespace, deployment, service, None])
    assert_close(predictions(scorer_of(folder, manifest, "all.yaml").predict(ROWS)), (A + B) / 2)
    assert_close(predictions(scorer_of(folder, "Seldon: {graph: all.yaml}").predict(ROWS)), (A + B) / 2)
    for documents, got in [
        ([namespace, service], "Namespace, Service"),
        ([deployment, deployment], "SeldonDeployment, SeldonDeployment"),
        ([deployment, {"Ensemble": {}}], "SeldonDeployment, one without a kind"),
    ]:
        with pytest.raises(zs.ConfigError, match=f"one SeldonDeployment .*; got {got}"):
            scorer_of(folder, yaml.safe_dump_all(documents))


def test_seldon_predictors_share_traffic_and_shadow(folder):
    predictors = [
        {"name": "main", "traffic": 100, "graph": model_node("a")},
        {"name": "canary", "graph": AVERAGE},
        {"name": "next", "shadow": True, "graph": model_node("b")},
    ]
    table = scorer_of(folder, {"spec": {"predictors": predictors}}).predict(ROWS)
    assert set(versions(table)) == {"main"}
    assert_close([each["prediction"] for each in table["shadow"].to_pylist()], B)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ({"name": "n", "type": "TRANSFORMER", "children": [model_node("a")]}, "node 'n' is a TRANSFORMER"),
        (
            {"name": "n", "type": "ROUTER", "implementation": "SIMPLE_ROUTER"},
            r"'n' is a ROUTER \(SIMPLE_ROUTER\)",
        ),
        ({"name": "n", "implementation": "SIMPLE_MODEL"}, r"'n' \(SIMPLE_MODEL\) has no modelUri"),
        (model_node("a", children=[model_node("b")]), r"'a' passes its output on to \['b'\]"),
        (model_node("a", parameters=[{"name": "method", "value": "predict"}]), "'a' has the parameters"),
        (model_node("missing"), "'missing': .*does not exist"),
        ({**AVERAGE, "children": []}, "'avg': AVERAGE_COMBINER needs at least one child"),
        ({**AVERAGE, "children": [model_node("a")] * 2}, "the same name"),
        (ab_test("0.5", AVERAGE), "needs two children, got 1"),
        (ab_test("half", AVERAGE, model_node("a")), "ratioA must be from 0 to 1, got 'half'"),
    ],
)
def test_other_seldon_nodes_are_refused_by_name(folder, node, message):
    with pytest.raises(zs.ConfigError, match=message):
        scorer_of(folder, {"graph": {**AVERAGE, "name": "top", "children": [node]}})
