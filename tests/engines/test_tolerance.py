"""``tolerance=``, OpenVINO, the cache of conversions, and engines in composed models."""

import os
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import zoo_spark_serving as zs
from tests.nets import mlp
from zoo_spark_serving.engines import on_worker, tolerance
from zoo_spark_serving.engines.comparing import Accuracy
from zoo_spark_serving.engines.onnx import converting, guarded
from zoo_spark_serving.models.base import Placement
from zoo_spark_serving.models.kinds.openvino import has_bf16, openvino
from zoo_spark_serving.models.loaded import LoadedModel
from zoo_spark_serving.planning.first_rows import FirstRows
from zoo_spark_serving.reading.base import ONE_COLUMN
from zoo_spark_serving.scorer import planner_of
from zoo_spark_serving.storage import local_folders

IMAGES = np.random.default_rng(0).random((200, 3, 8, 8), np.float32)
ROWS = np.random.default_rng(1).normal(size=(40, 4)).astype(np.float32)


def convolutions(lead=0.3):
    """One class is ahead, so that rounding changes no label."""
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(288, 5)
    layers[-1].bias.data[0] += lead
    return torch.nn.Sequential(*layers).eval()


def eager(module, rows):
    return module(torch.from_numpy(rows)).detach().numpy()


def scores(scorer, rows):
    return np.array(scorer.predict(rows)["prediction"].to_pylist())


def errors(got, wanted):
    return np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted, axis=1)


@pytest.fixture
def ranking(monkeypatch):
    """Stands in for the clock: these precisions are the fastest, in this order."""

    def rank(*precisions):
        def candidate(engine, precision, graph, speed, make=tolerance._Candidate):
            return make(
                engine, precision, graph, 9 - precisions.index(precision) if precision in precisions else 1
            )

        monkeypatch.setattr(tolerance, "_Candidate", candidate)
        monkeypatch.setattr(
            on_worker, "_seconds", lambda predict, batch: 1 + isinstance(predict, LoadedModel)
        )

    return rank


@pytest.mark.long
@pytest.mark.parametrize("engine", ["onnx", "openvino"])
def test_calibrated_int8_stays_within_the_tolerance_and_odd_rows_go_to_torch(engine, ranking):
    ranking("static int8")
    module = convolutions()
    scorer = zs.Scorer(module, engine=engine, tolerance=0.1)
    got = errors(scores(scorer, IMAGES), eager(module, IMAGES))
    assert np.median(got) > 1e-4 and got.max() < 0.1
    assert f"{engine} static int8, 9.00x" in repr(
        scorer
    ) and "on 32 of the rows, the same top class in" in repr(scorer)
    assert repr(scorer).endswith("-within-0.1')")
    for odd in IMAGES[:4] * 3, IMAGES[:4] - 0.5, IMAGES[:4] / 100:
        assert errors(scores(scorer, odd), eager(module, odd)).max() < 1e-5
    assert np.isnan(scores(scorer, IMAGES[:2] * np.nan)).all()
    assert not any(row.tobytes() in pickle.dumps(scorer) for row in IMAGES[1:])


@pytest.fixture
def bf16():
    if not has_bf16():
        pytest.skip("this CPU has no bf16 instructions")


@pytest.mark.long
@pytest.mark.parametrize("options", [{"tolerance": 0.05}, {"precision": "bf16"}])
def test_openvino_computes_in_bf16_only_when_asked(options, ranking, bf16):
    ranking("bf16")
    module = convolutions()
    wanted, scorer = eager(module, IMAGES), zs.Scorer(module, engine="openvino", **options)
    got = errors(scores(scorer, IMAGES), wanted)
    assert np.median(got) > 1e-4 and got.max() < 0.05 and "bf16" in repr(scorer)
    assert np.isnan(scores(scorer, IMAGES[:2] * np.nan)).all()
    assert errors(scores(zs.Scorer(module, engine="openvino"), IMAGES), wanted).max() < 1e-5


def test_one_large_row_does_not_blur_its_neighbours_in_int8():
    torch.manual_seed(0)
    module, rows = torch.nn.Linear(192, 64), IMAGES.reshape(200, -1).copy()
    scorer = zs.Scorer(module, precision="int8")
    assert 1e-4 < errors(scores(scorer, rows), eager(module, rows)).max() < 0.05
    rows[7, 0] = 255
    assert errors(scores(scorer, rows), eager(module, rows)).max() < 0.05


def test_rows_that_calibrate_do_not_judge(ranking, monkeypatch):
    def noting(function, seen, batches_of):
        return lambda first, given: (
            seen.update(row.tobytes() for b in batches_of(given) for row in b["input"])
            or function(first, given)
        )

    calibrating, judging_rows = set(), set()
    monkeypatch.setattr(
        tolerance, "with_static_scales", noting(tolerance.with_static_scales, calibrating, list)
    )
    monkeypatch.setattr(
        Accuracy, "of", noting(Accuracy.of, judging_rows, lambda cases: [b for b, _ in cases])
    )
    ranking("static int8")
    scores(zs.Scorer(convolutions(), engine="onnx", tolerance=0.1), IMAGES)
    assert len(calibrating) == len(judging_rows) == 32 and not calibrating & judging_rows


def test_the_sample_has_each_kind_of_rows_that_take_turns():
    (sample,) = FirstRows(lambda size: [list(range(128))[:size]]).wide_sample()
    assert len(set(sample)) == 64 and 20 < sum(row % 2 for row in sample) < 44


def test_it_is_the_raw_output_that_counts_and_a_tight_tolerance_keeps_float32(ranking):
    ranking("static int8", "float32")
    scorer = zs.Scorer(convolutions(), engine="onnx", tolerance=1e-4, postprocess=lambda y: y * 0 + 1)
    scorer.predict(IMAGES)
    assert "engine='onnx float32" in repr(
        scorer
    ) and "Passed over: onnx static int8 (9.00x): relative error" in repr(scorer)


def test_without_enough_rows_it_stays_float32_until_they_come(ranking, caplog):
    ranking("static int8")
    module = convolutions()
    scorer = zs.Scorer(module, engine="onnx", tolerance=0.1, example=IMAGES[0])
    assert errors(scores(scorer, IMAGES[:3]), eager(module, IMAGES[:3])).max() < 1e-5
    assert "It stays float32" in caplog.text
    scorer.predict(IMAGES)
    assert "static int8" in repr(scorer)


def test_a_worker_with_another_cpu_judges_on_its_own_first_rows(ranking, monkeypatch, caplog):
    def errors_by_batch():
        predict = recipe.load(Placement())
        return [errors(predict({"input": rows}), eager(module, rows)).max() for rows in np.split(IMAGES, 5)]

    ranking("static int8")
    module = convolutions()
    scorer = zs.Scorer(module, engine="onnx", tolerance=0.1)
    scorer.predict(IMAGES)
    recipe = planner_of(scorer).plan(ONE_COLUMN).recipe
    monkeypatch.setattr(tolerance, "cpu_features", lambda: frozenset(["another"]))
    first, second, *later = errors_by_batch()
    assert max(first, second) < 1e-6 and 1e-4 < max(later) < 0.1
    trusted = guarded._trusted_outputs
    monkeypatch.setattr(guarded, "_trusted_outputs", lambda *args: [each * 0.8 for each in trusted(*args)])
    assert max(errors_by_batch()) < 1e-6
    assert "engine on this worker: float32. Passed over: static int8: relative error" in caplog.text


def test_a_precision_that_changes_the_labels_is_passed_over_whatever_its_error(ranking):
    ranking("static int8", "float32")
    module = convolutions()
    # The classes differ by far less than the outputs' size, so int8 is within the tolerance and yet flips them.
    module[-1].weight.data = module[-1].weight.data[:1] + 1e-3 * module[-1].weight.data
    module[-1].bias.data[:] = 5
    scorer = zs.Scorer(module, engine="onnx", tolerance=0.1)
    assert (scores(scorer, IMAGES).argmax(axis=1) == eager(module, IMAGES).argmax(axis=1)).mean() > 0.95
    assert "engine='onnx float32" in repr(scorer)
    error, share = re.search(
        r"int8 \(9.00x\): relative error at most (\S+) .* class in (\d+)%", repr(scorer)
    ).groups()
    assert float(error) < 0.1 and int(share) < 95


def test_a_saved_folder_keeps_the_choice_for_a_job_that_has_no_rows_to_show(ranking, tmp_path):
    ranking("static int8")
    module = convolutions()
    scorer = zs.Scorer(module, engine="onnx", tolerance=0.1)
    chosen = scores(scorer, IMAGES)
    scorer.save(tmp_path / "model")
    stored = b"".join(file.read_bytes() for file in (tmp_path / "model").rglob("*") if file.is_file())
    assert not any(row.tobytes() in stored for row in IMAGES)

    opened = zs.Scorer(tmp_path / "model")
    got = np.concatenate([scores(opened, rows) for rows in np.split(IMAGES, 25)])
    assert "static int8, as saved" in repr(opened) and repr(opened).endswith("-within-0.1')")
    assert errors(got[:64], eager(module, IMAGES[:64])).max() < 1e-5
    assert (
        np.median(errors(got[64:], chosen[64:]))
        < 1e-6
        < np.median(errors(got[64:], eager(module, IMAGES[64:])))
    )

    plain = zs.Scorer(tmp_path / "model", engine="torch")
    assert errors(scores(plain, IMAGES), eager(module, IMAGES)).max() < 1e-5 and "within" not in repr(plain)


def test_the_error_is_the_worst_rows_and_each_output_counts_alone():
    wanted = {"big": np.float32([[300, 400], [3, 4]]), "small": np.float32([1, 1]), "label": np.array([1, 2])}
    for change, worst in (
        ({"big": np.float32([[300, 400], [3, 5]])}, 0.2),
        ({"small": np.float32([1.5, 1])}, 0.5),
    ):
        assert Accuracy.of(lambda _, change=change: wanted | change, [({}, wanted)]).worst == pytest.approx(
            worst
        )
    for change in {"label": np.array([1, 3])}, {"small": np.float32([1, np.nan])}:
        assert Accuracy.of(lambda _, change=change: wanted | change, [({}, wanted)]).worst == np.inf


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": 5, "engine": "auto"}, "above 0 and below 1"),
        ({"tolerance": 0.1, "engine": "auto", "precision": "int8"}, "precision must be left out"),
    ],
)
def test_settings_that_contradict_a_tolerance(options, message):
    with pytest.raises(zs.ConfigError, match=message):
        zs.Scorer(mlp(), **options)


class Scaled(torch.nn.Linear):
    factor = 2

    def forward(self, x):
        return super().forward(x) * self.factor


@pytest.mark.long
def test_a_conversion_is_paid_once_and_never_taken_for_anothers(tmp_path, monkeypatch):
    def check(conversions):
        assert errors(scores(zs.Scorer(module, engine="onnx"), ROWS), eager(module, ROWS)).max() < 1e-5
        assert len(made) == conversions

    module, made, convert = Scaled(4, 3), [], converting._checked_graph
    monkeypatch.setenv(local_folders.CONVERSIONS, str(tmp_path))
    monkeypatch.setattr(converting, "_checked_graph", lambda *args: made.append(1) or convert(*args))
    check(1)
    check(1)
    monkeypatch.setattr(Scaled, "factor", 3)
    check(2)
    module.bias.data[0] += 1e-6
    check(3)
    for file in tmp_path.iterdir():
        file.write_bytes(file.read_bytes()[:-1])
    check(4)


def test_the_cache_keeps_to_its_size_and_to_its_own_files(tmp_path, monkeypatch):
    monkeypatch.setenv(local_folders.CONVERSIONS, str(tmp_path))
    monkeypatch.setattr(local_folders, "_MOST_BYTES", 250)
    (tmp_path / "mine.v1").write_bytes(b"x" * 999)
    for age, letter in enumerate("abc"):
        local_folders.remembered(letter * 64, lambda: b"x" * 100)
        os.utime(tmp_path / f"{letter * 64}.v1", (age, age))
    assert sorted(file.name[0] for file in tmp_path.iterdir()) == ["b", "c", "m"]
    for unusable in "", str(tmp_path / "mine.v1" / "below"):
        monkeypatch.setenv(local_folders.CONVERSIONS, unusable)
        assert local_folders.remembered("b" * 64, lambda: b"new") == b"new"


@pytest.mark.long
def test_each_torch_member_of_a_composed_model_gets_the_engine():
    def composed():
        inner = zs.Ensemble(
            {"net": zs.Scorer(one, preprocess=np.abs), "rule": lambda x: one(torch.from_numpy(x)).detach()}
        )
        return zs.Shadow(zs.Split({"a": inner, "b": zs.PerKey({"eu": other}, key="region")}, key="user"), one)

    one, other = mlp(), torch.nn.Linear(4, eager(mlp(), ROWS).shape[1])
    rows = {"x": ROWS, "user": list(map(str, range(40))), "region": ["eu"] * 39 + ["mars"]}
    scorer = zs.Scorer(composed(), engine="onnx")
    got, wanted = scorer.predict(rows).to_pylist(), zs.Scorer(composed()).predict(rows).to_pylist()
    assert repr(scorer).count("onnx, largest deviation") == 2 and "member 'eu'" in repr(scorer)
    for mine, plain in zip(got, wanted, strict=True):
        assert (mine["error"], mine["model_version"]) == (plain["error"], plain["model_version"])
        np.testing.assert_allclose(mine["prediction"] or 0, plain["prediction"] or 0, atol=1e-5)


def test_an_openvino_file_opens_scores_and_saves(tmp_path):
    ov, weights = openvino(), np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
    x = ov.opset13.parameter([-1, 4], np.float32, name="features")
    (tmp_path / "ir").mkdir()
    ov.save_model(
        ov.Model([ov.opset13.matmul(x, weights, False, False)], [x]), tmp_path / "ir" / "net.xml", False
    )
    zs.Scorer(tmp_path / "ir").save(tmp_path / "saved")
    for path in "ir", "ir/net.xml", "saved":
        scorer = zs.Scorer(tmp_path / path)
        *good, bad = scorer.predict([*ROWS.tolist(), [1.0]]).to_pylist()
        np.testing.assert_allclose([row["prediction"] for row in good], ROWS @ weights, atol=1e-5)
        assert "'features': expected shape [4]" in bad["error"]["message"] and "engine='openvino'" in repr(
            scorer
        )
    (tmp_path / "ir" / "net.bin").unlink()
    with pytest.raises(zs.ConfigError, match=r"weights in net\.bin"):
        zs.Scorer(tmp_path / "ir" / "net.xml")


def test_an_operators_error_on_one_thread_is_not_answered_with_the_last_batch(tmp_path):
    ov = openvino()
    x = ov.opset13.parameter([-1, 2], np.int32, name="x")
    ov.save_model(ov.Model([ov.opset13.gather_elements(x, x, 1)], [x]), tmp_path / "net.xml")
    predict = planner_of(zs.Scorer(tmp_path / "net.xml")).setup.package.recipe.load(Placement(threads=1))
    assert predict({"x": np.int32([[1, 0]])}).tolist() == [[0, 1]]
    with pytest.raises(RuntimeError, match="GatherElement"):
        predict({"x": np.int32([[17, 0]])})


def test_an_openvino_file_neither_wraps_nor_remembers(tmp_path):
    ov, ops = openvino(), openvino().opset13
    x, y = ops.parameter([-1, 2], np.int64), ops.parameter([1, 2], np.float32)
    memory = ops.read_value(ops.constant(np.zeros((1, 2), np.float32)), "sum", np.float32, [1, 2])
    total = ops.add(memory, y)
    graphs = {
        "product": (ov.Model([ops.reduce_prod(x, [1])], [x]), [10**10, 6]),
        "rounded": (ov.Model([ops.convert(ops.reduce_prod(y, [1]), np.int64)], [y]), [10**10, 6]),
        "memory": (ov.Model([ops.result(total)], [ops.assign(total, "sum")], [y]), [[1e5, 1e5], [2, 3]]),
    }
    for name, (graph, expected) in graphs.items():
        ov.save_model(graph, tmp_path / f"{name}.xml")
        assert scores(zs.Scorer(tmp_path / f"{name}.xml"), [[10**5, 10**5], [2, 3]]).tolist() == expected


INTEGER_GRAPHS = {
    "product": (lambda ops, x: ops.multiply(x, x), lambda x: x * x),
    "remainder of a product": (
        lambda ops, x: ops.floor_mod(ops.multiply(x, x), np.int64(7)),
        lambda x: x * x % 7,
    ),
    "remainder": (lambda ops, x: ops.floor_mod(x, np.int64(1000)), lambda x: x % 1000),
    "sum": (lambda ops, x: ops.subtract(ops.reduce_sum(x, [1], True), x), lambda x: x[:, ::-1]),
    "table of ids": (
        lambda ops, x: ops.gather(np.int64([5, 10**10]), ops.minimum(x, np.int64(1)), 0),
        lambda x: np.int64([5, 10**10])[np.minimum(x, 1)],
    ),
}


def integer_graph(make, path):
    """An OpenVINO file that computes in int64, and gives the result as a float."""
    ov = openvino()
    x = ov.opset13.parameter([-1, 2], np.int64)
    ov.save_model(ov.Model([ov.opset13.convert(make(ov.opset13, x), np.float32)], [x]), path, False)
    return path


@pytest.mark.parametrize("case", INTEGER_GRAPHS)
def test_int64_arithmetic_that_ends_in_a_float_is_exact_in_an_openvino_file(case, tmp_path):
    make, plain = INTEGER_GRAPHS[case]
    scorer = zs.Scorer(integer_graph(make, tmp_path / "net.xml"))
    for rows in np.int64([[0, 3]]), np.int64([[70_001, 5]]), np.int64([[100_000_001, 70_001], [2, 3]]):
        assert scores(scorer, rows).tolist() == plain(rows).astype(np.float32).tolist()


def test_a_row_that_openvino_cannot_compute_exactly_fails_alone(tmp_path):
    """The reference implementation has no CumSum of integers."""
    path = integer_graph(lambda ops, x: ops.cum_sum(ops.multiply(x, x), np.int64(1)), tmp_path / "net.xml")
    good, bad = zs.Scorer(path).predict(np.int64([[2, 3], [70_001, 3]])).to_pylist()
    assert good["prediction"] == [4, 13]
    assert "Multiply may reach integers of 2**24" in bad["error"]["message"]


def in_a_loop(ops, x, step, trips=2, is_iterator=False):
    """Applies ``step`` to ``x`` so many times, in a Loop or a TensorIterator."""
    value, tick = ops.parameter(x.output(0).get_partial_shape(), np.int64), ops.parameter([1], np.float32)
    # An iterator runs once for each slice of an input, which its body must use.
    result = ops.result(step(ops, ops.add(value, ops.convert(tick, np.int64)) if is_iterator else value))
    if is_iterator:
        loop = ops.tensor_iterator()
        loop.set_function(openvino().Model([result], [value, tick]))
        loop.set_sliced_input(tick, ops.constant(np.zeros(trips, np.float32)).output(0), 0, 1, 1, -1, 0)
    else:
        loop = ops.loop(ops.constant(np.int64(trips)).output(0), ops.constant(True).output(0))
        loop.set_function(openvino().Model([result, ops.result(ops.constant(True))], [value]))
        loop.set_special_body_ports([-1, 1])
    loop.set_merged_input(value, x.output(0), result.output(0))
    last = loop.get_iter_value(result.output(0), -1)
    loop.validate_and_infer_types()
    return last


def in_a_branch(ops, x, then, otherwise=lambda ops, x: x):
    """Applies ``then`` to a batch that has an odd number, and ``otherwise`` to any other."""
    is_odd = ops.greater(ops.floor_mod(ops.convert(x, np.int32), np.int32(2)), np.int32(0))
    branch = ops.if_op(ops.reduce_logical_or(is_odd, [0, 1]).output(0))
    values = [ops.parameter([-1, 2], np.int64) for _ in range(2)]
    results = [ops.result(step(ops, value)) for step, value in zip((then, otherwise), values, strict=True)]
    branch.set_then_body(openvino().Model(results[:1], values[:1]))
    branch.set_else_body(openvino().Model(results[1:], values[1:]))
    branch.set_input(x.output(0), *values)
    return branch.set_output(*results)


def square_mod_7(ops, x):
    """Only the first round of a loop sees large numbers, and none of them leaves the body."""
    return ops.floor_mod(ops.multiply(x, x), np.int64(7))


BODIES = {
    "Loop": (lambda ops, x: in_a_loop(ops, x, square_mod_7), lambda x: x**4 % 7),
    "TensorIterator": (lambda ops, x: in_a_loop(ops, x, square_mod_7, 2, True), lambda x: x**4 % 7),
    "If": (lambda ops, x: in_a_branch(ops, x, square_mod_7), lambda x: x * x % 7 if x % 2 else x),
    "If, in its second branch": (
        lambda ops, x: in_a_branch(
            ops, x, lambda ops, x: x, lambda ops, x: square_mod_7(ops, ops.add(x, np.int64(1)))
        ),
        lambda x: x if x % 2 else (x + 1) ** 2 % 7,
    ),
    "Loop around an If": (
        lambda ops, x: in_a_loop(ops, x, lambda ops, x: in_a_branch(ops, x, square_mod_7), 1),
        lambda x: x * x % 7 if x % 2 else x,
    ),
    "If that gives a large constant": (
        lambda ops, x: in_a_branch(ops, x, lambda ops, x: ops.broadcast(np.int64(10**10), ops.shape_of(x))),
        lambda x: 10**10 if x % 2 else x,
    ),
}


@pytest.mark.parametrize("case", BODIES)
def test_int64_arithmetic_in_a_loop_or_a_branch_is_exact_or_refused(case, tmp_path):
    make, plain = BODIES[case]
    scorer = zs.Scorer(integer_graph(make, tmp_path / "net.xml"), example=np.int64([2, 2]))
    for value in 2, 70_001, 70_000, 3:
        (row,) = scorer.predict(np.int64([[value] * 2])).to_pylist()
        if row["error"]:
            assert max(value, plain(value)) > 3
            assert "may reach integers of 2**24" in row["error"]["message"]
            assert f"inside its {case.replace(',', ' ').split()[0]}" in row["error"]["message"]
        else:
            assert row["prediction"] == [plain(value)] * 2


@pytest.mark.parametrize("trips", [0, 1, 1000])
def test_a_loop_that_only_counts_is_not_refused(trips, tmp_path):
    path = integer_graph(
        lambda ops, x: in_a_loop(ops, x, lambda ops, x: ops.add(x, np.int64(1)), trips), tmp_path / "net.xml"
    )
    assert scores(zs.Scorer(path), np.int64([[0, 70_001]])).tolist() == [[trips, 70_001 + trips]]


@pytest.mark.long
def test_integers_that_openvino_would_cut_go_to_torch():
    class Remainder(torch.nn.Module):
        def forward(self, ids):
            return (ids * ids % 7).float()

    scorer = zs.Scorer(Remainder(), engine="openvino", inputs={"ids": zs.TensorSpec("int64", (1,))})
    for value in 5, 70_001, 2**31 + 3:
        assert scores(scorer, [[value]] * 2).tolist() == [[value * value % 7]] * 2


@pytest.mark.long
def test_no_library_sends_usage_statistics():
    code = """
import os, sys, zoo_spark_serving.models.kinds.openvino as ours
ours.openvino()
from huggingface_hub import constants
from mlflow.environment_variables import MLFLOW_DISABLE_TELEMETRY
assert not any(name.startswith("openvino_telemetry") for name in sys.modules)
assert constants.HF_HUB_DISABLE_TELEMETRY and MLFLOW_DISABLE_TELEMETRY.get()
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
