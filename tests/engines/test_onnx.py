"""Where ONNX Runtime and torch differ, a row gets torch's answer or torch's error."""

import dataclasses
import logging

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import zoo_spark_serving as zs
from tests.formulas import Formula, assert_as_torch
from zoo_spark_serving.engines.onnx import guarded as guarded_onnx
from zoo_spark_serving.planning import engine
from zoo_spark_serving.planning.engine import trials_for

TABLE = torch.arange(24.0).reshape(8, 3)
USUAL = [1.0, 2.0, 3.0, 0.5]
NAN = float("nan")


@pytest.fixture
def by_graph(monkeypatch):
    """An entry for each batch that the graph answered."""
    batches, trusted = [], guarded_onnx._trusted_outputs

    def counting(*args):
        batches.append(trusted(*args))
        return batches[-1]

    monkeypatch.setattr(guarded_onnx, "_trusted_outputs", counting)
    return batches


@pytest.fixture
def given_rows(monkeypatch):
    """Sets the job's rows that an engine is checked on."""

    def give(*rows):
        own = tuple({"x": np.float32([row])} for row in rows)
        monkeypatch.setattr(
            engine,
            "trials_for",
            lambda run, proven, _: trials_for(run, dataclasses.replace(proven, rows=own)),
        )

    return give


def assert_each_as_torch(scorer, module, rows):
    """A batch for each row, so that no neighbour sends it to torch. Twice, as an older torch's graph needs."""
    for row in rows:
        assert_as_torch(scorer, module, [np.float32(row)] * 2)


def first(x):
    return x[:, 0].long()


def starting(*values):
    return [[value, *USUAL[1:]] for value in values]


def filled(*values):
    return [[value] * 4 for value in values]


CASES = {
    "embedding": (lambda x: F.embedding(first(x), TABLE), starting(-1, -8, 8, 1e12, NAN)),
    "one_hot": (lambda x: F.one_hot(first(x), 8), starting(9, 8, -1)),
    "gather": (lambda x: x.gather(1, x[:, :1].long()), starting(-1, 4)),
    "scatter": (lambda x: torch.zeros_like(x).scatter(1, x[:, :1].long(), 1.0), starting(-1, 4)),
    "subscript": (lambda x: TABLE[first(x)], starting(-1, -9, 8)),
    "integer division": (lambda x: (x[:, 1] * 7).long() // first(x), starting(0, -3)),
    "logsigmoid": (F.logsigmoid, filled(-20, -200, 20)),
    "small gates": (lambda x: torch.cat([F.silu(x), F.glu(x), x.sigmoid()], 1), filled(-20, -60)),
    "loss": (
        lambda x: F.binary_cross_entropy_with_logits(x, (x > 1).float(), reduction="none"),
        starting(-5, -99),
    ),
    "layer_norm": (lambda x: F.layer_norm(x, (4,)), [[10_000, 10_001, 10_002, 9_999]]),
    "new infinity": (lambda x: x.softmax(1).log(), starting(-110, 110)),
    "hidden NaN": (lambda x: (x + 9).sqrt().relu().amax(1), starting(-10)),
    "ties": (lambda x: x.topk(2).indices, [*filled(1), [0, 3, 3, 3]]),
    "cast": (lambda x: (x + 9).to(torch.uint8), starting(300, -20, 3e9)),
}


@pytest.mark.long
@pytest.mark.parametrize("engine", ["onnx", "openvino"])
@pytest.mark.parametrize("case", CASES)
def test_an_operator_fares_as_in_torch(case, engine, by_graph, given_rows):
    function, rows = CASES[case]
    given_rows(USUAL, USUAL[::-1])
    module = Formula(function)
    scorer = zs.Scorer(module, engine=engine, example=np.float32(USUAL))
    assert_each_as_torch(scorer, module, rows)
    by_graph.clear()
    assert_each_as_torch(scorer, module, [USUAL])
    assert by_graph


@pytest.mark.long
def test_a_branch_on_one_length_goes_to_torch():
    module = Formula(lambda x: -x.sum(1) if x.shape[1] == 100 else x.sum(1))
    scorer = zs.Scorer(module, engine="onnx", inputs={"x": zs.TensorSpec("float32", (None,))})
    assert_each_as_torch(scorer, module, [[1] * n for n in (99, 100, 101)])


@pytest.mark.long
def test_a_length_that_a_program_refuses_is_refused_on_onnx():
    sizes = {0: torch.export.Dim("rows"), 1: torch.export.Dim("length", max=80)}
    program = torch.export.export(Formula(lambda x: x.sum(1)), (torch.ones(2, 4),), dynamic_shapes=(sizes,))
    assert_each_as_torch(zs.Scorer(program, engine="onnx"), program.module(), [[1] * n for n in (80, 81)])


def test_a_programs_own_shape_tests_hold_on_onnx():
    module = Formula(lambda x: -x.sum(1) if x.shape[1] == 100 else x.sum(1))
    sizes = dict.fromkeys((0, 1), torch.export.Dim.AUTO)
    program = torch.export.export(module, (torch.ones(2, 4),), dynamic_shapes=(sizes,))
    assert_each_as_torch(zs.Scorer(program, engine="onnx"), program.module(), [[1] * n for n in (99, 100)])


def unlike_its_export(step):
    return Formula(lambda x: (x if torch.compiler.is_compiling() else step(x)) * 2)


def refuse_one_value(x):
    if (x == 1234.5).any():
        raise ValueError("bad value")
    return x


@pytest.mark.parametrize(
    ("step", "reason"),
    [(lambda x: x * (x != 1234.5), "its outputs disagree"), (refuse_one_value, "that torch refuses")],
)
def test_a_graph_that_fails_on_the_jobs_rows_is_not_used(step, reason, given_rows, caplog):
    module, rows = unlike_its_export(step), starting(1, 1234.5)
    given_rows(*rows)
    with pytest.raises(zs.ConfigError, match=f"engine='onnx' cannot be used.*{reason}"):
        zs.Scorer(module, engine="onnx", example=np.float32(USUAL)).predict(rows)
    assert_each_as_torch(zs.Scorer(module, engine="auto", example=np.float32(USUAL)), module, rows)
    assert "engine: torch, since ONNX cannot be used" in caplog.text and reason in caplog.text


def test_torch_takes_the_values_beyond_those_that_agreed():
    module = unlike_its_export(lambda x: x.clamp(max=1000))
    scorer = zs.Scorer(module, engine="onnx", example=np.float32(USUAL))
    assert_each_as_torch(scorer, module, starting(500, 5000))
    assert "torch takes rows whose largest x is outside 0 to 512" in repr(scorer)


def test_auto_keeps_torch_where_most_rows_would_go_back_to_it(given_rows, caplog):
    caplog.set_level(logging.INFO, "zoo_spark_serving")
    rows = starting(NAN, NAN, 1)
    given_rows(*rows)
    zs.Scorer(Formula(torch.tanh), engine="auto", inputs={"x": zs.TensorSpec("float32", (4,))}).predict(rows)
    assert "torch, since ONNX would hand most of the rows back" in caplog.text


@pytest.mark.long
def test_a_value_that_sets_a_size_is_not_tried_at_its_extremes(monkeypatch):
    def forward(x):
        count = x.abs().max().long().item()
        torch._check(count >= 0)
        return x + torch.arange(count).sum()

    def guarded(graph, names, tensors):
        if np.abs(tensors[0]).max() > 10_000:
            pytest.fail("the graph got a huge size")
        return trusted(graph, names, tensors)

    trusted = guarded_onnx._trusted_outputs
    monkeypatch.setattr(guarded_onnx, "_trusted_outputs", guarded)
    module = Formula(forward)
    assert_each_as_torch(
        zs.Scorer(module, engine="onnx", example=np.float32(USUAL)), module, starting(5, 2000)
    )


@pytest.mark.skipif(torch.__version__ >= "2.7", reason="later releases translate it")
def test_a_graph_that_would_crash_onnx_runtime_is_not_loaded():
    module = Formula(lambda x: F.embedding_bag(x.long(), TABLE))
    with pytest.raises(zs.ConfigError, match="EmbeddingBag"):
        zs.Scorer(module, engine="onnx", example=np.float32(USUAL)).predict([USUAL])


def test_a_batch_that_overflows_16_bits_is_scored_in_full_precision():
    module = Formula(lambda x: x @ (TABLE[:4] * 100))
    assert_each_as_torch(
        zs.Scorer(module, precision="fp16", example=np.float32(USUAL)), module, filled(999, 1e6)
    )
