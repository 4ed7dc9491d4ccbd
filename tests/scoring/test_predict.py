"""Good input of every kind, through ``Scorer.predict``."""

import collections
import subprocess
import sys
import threading

import cloudpickle
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch import nn

import zoo_spark_serving as zs
from tests.nets import Recommender, assert_close, messages, mlp, plain, zoo_json

X = np.random.default_rng(0).normal(size=(20, 4)).astype(np.float32)

FORMS = {
    "ndarray": lambda: X,
    "doubles": lambda: X.astype(np.float64),
    "big-endian": lambda: X.astype(">f4"),
    "tensor": lambda: torch.from_numpy(X),
    "lists": X.tolist,
    "list of arrays": lambda: list(X),
    "series": lambda: pd.Series(list(X)),
    "frame": lambda: pd.DataFrame(X, columns=list("abcd")),
    "arrow": lambda: pa.array(X.tolist()),
    "sliced large list": lambda: pa.array([[9.0], None, *X.tolist()], pa.large_list(pa.float32()))[2:],
    "chunked": lambda: pa.chunked_array([X[:7].tolist(), X[7:].tolist()]),
    "fixed size": lambda: pa.FixedSizeListArray.from_arrays(X.ravel(), 4),
    "zoo-json": lambda: [zoo_json(row) for row in X],
    "json": lambda: pd.Series([str(row.tolist()) for row in X]),
    "zoo-arrow": lambda: [zs.encode({"t": row}, "zoo-arrow") for row in X],
    "arrow ipc": lambda: [zs.encode({"t": row}, "arrow") for row in X],
    "packed": lambda: [row.tobytes() for row in X],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_input_gives_what_plain_torch_does(form):
    model = mlp()
    table = zs.Scorer(model).predict(FORMS[form]())
    assert table.column_names == ["prediction", "error", "model_version"]
    assert messages(table) == [None] * len(X)
    assert_close(table["prediction"].to_pylist(), [plain(model, row) for row in X])


def test_the_callers_module_is_left_alone_and_later_training_does_not_reach_the_scorer():
    model = mlp().train()
    expected = plain(mlp(), X[0])
    scorer = zs.Scorer(model)
    nn.init.zeros_(model[0].weight)
    assert_close(scorer.predict(X[:1])["prediction"][0].as_py(), expected)
    assert model.training and all(parameter.requires_grad for parameter in model.parameters())


def test_the_version_follows_the_weights():
    def version(model):
        return zs.Scorer(model).predict(X[:1])["model_version"][0].as_py()

    assert version(mlp()) == version(mlp().train()) != version(mlp(seed=1))


Pair = collections.namedtuple("Pair", "low high")


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x.sum(1), 3.0),
        (lambda x: x.reshape(-1, 2, 1, 1), [[[1.0]], [[2.0]]]),
        (lambda x: {"a": x[:, 0], "b": {"c": x > 1}}, {"a": 1.0, "b": {"c": [False, True]}}),
        (lambda x: (x[:, 0], x.argmax(1)), {"0": 1.0, "1": 1}),
        (lambda x: Pair(x.min(1), x.max(1)), {"low": 1.0, "high": 2.0}),
        (lambda x: (x * 100).astype(np.uint8), [100, 200]),
        (lambda x: x.astype(np.float16), [1.0, 2.0]),
        (lambda x: np.array(["no", "yes"])[x.argmax(1)], "yes"),
        (lambda x: [np.flatnonzero(row) for row in x], [0, 1]),
    ],
)
def test_outputs_keep_their_structure(function, expected):
    assert zs.Scorer(function).predict([[1.0, 2.0]] * 5)["prediction"].to_pylist() == [expected] * 5


def test_a_model_that_reuses_its_output_buffer():
    buffer = np.empty((4, 1))
    scorer = zs.Scorer(lambda x: np.multiply(x, 2, out=buffer[: len(x)]), batch_size=2, example=[1.0])
    assert scorer.predict(np.arange(5.0)[:, None])["prediction"].to_pylist() == [[0], [2], [4], [6], [8]]


def test_a_model_that_squeezes_scores_a_lone_row():
    class Squeezing(nn.Linear):
        def forward(self, x):
            return super().forward(x).squeeze()

    model = Squeezing(4, 1)
    got = zs.Scorer(model).predict(X[:1])["prediction"].to_pylist()
    assert_close(got, [model(torch.from_numpy(X[0])).item()])


def test_rows_of_different_shapes_get_what_they_would_alone():
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    rows = [np.random.default_rng(n).normal(size=(2, n)).tolist() for n in (5, 3, 5, 9, 3)]
    for values in (rows, pa.array(rows), [zoo_json(row) for row in rows]):
        assert_close(
            zs.Scorer(model).predict(values)["prediction"].to_pylist(), [plain(model, r) for r in rows]
        )


def test_json_integers_are_floats_for_an_mlp_and_ids_for_an_embedding():
    dense, table = mlp(2), nn.Embedding(5, 2)
    got = zs.Scorer(dense).predict(["[1, 2]"] * 20 + ["[1.5, 2]"])["prediction"].to_pylist()
    assert_close(got[-2:], [plain(dense, [1, 2]), plain(dense, [1.5, 2])])
    got = zs.Scorer(table).predict(["[1.0, 2.0]", "[1, 2]"])["prediction"].to_pylist()
    assert_close(got, [plain(table, [1, 2], dtype=torch.int64)] * 2)


def test_named_inputs_go_by_name():
    model = Recommender()
    table = zs.Scorer(model).predict(
        [
            '{"ids": [1, 2], "numbers": [3, 4]}',
            '{"numbers": [3, 4], "ids": [1, 2]}',
            '{"p": [1, 2], "q": [3, 4]}',
            '{"ids": [1, 2], "q": [3, 4]}',
        ]
    )
    assert_close(table["prediction"].to_pylist()[:2], [model.alone([1, 2], [3, 4])] * 2)
    assert "example=" in messages(table)[2]
    assert messages(table)[3] == "expected the inputs ['ids', 'numbers'], got ['ids', 'q']"


def test_further_names_reach_a_forward_with_kwargs():
    class Open(nn.Module):
        def forward(self, a, b=None, **more):
            return a + more["c"]

    assert zs.Scorer(Open()).predict([{"c": 1.0, "a": 2.0}])["prediction"].to_pylist() == [3.0]


def test_named_columns_of_different_kinds_meet_row_by_row():
    model = Recommender()
    ids, numbers = [[1], [2, 3], None, [4], [5, 6]], ["[1, 2]", "[3, 4]", "[5, 6]", "[7", "[0.5, 1]"]
    got = zs.Scorer(model).predict({"numbers": numbers, "ids": pa.array(ids)})["prediction"].to_pylist()
    assert got[2:4] == [None, None]
    expected = [model.alone([1], [1, 2]), model.alone([2, 3], [3, 4]), model.alone([5, 6], [0.5, 1])]
    assert_close([got[0], got[1], got[4]], expected)


def test_scalars_reach_a_model_that_wants_a_vector_of_one():
    model = nn.Linear(1, 1)
    got = zs.Scorer(model).predict(np.array([1.0, 2.0]))["prediction"].to_pylist()
    assert_close(got, [plain(model, [1.0]), plain(model, [2.0])])


def test_a_flat_column_fills_a_declared_shape():
    scorer = zs.Scorer(lambda x: x[:, 1], inputs={"x": zs.TensorSpec("float32", (2, 2))})
    assert scorer.predict(np.array([[1, 2, 3, 4]]))["prediction"].to_pylist() == [[3.0, 4.0]]


def test_many_gives_an_entry_per_instance_and_is_named_when_missing():
    model, values = mlp(), [zoo_json(*X[:3]), zoo_json(X[3]), zoo_json(), zoo_json(X[0], X[1, :3])]
    table = zs.Scorer(model).predict(values, many=True)
    three, one, none, bad = table["prediction"].to_pylist()
    assert_close(three + one, [plain(model, row) for row in X[:4]])
    assert (none, bad) == ([], None)
    assert messages(table)[3] == "instance 1: input 'input': expected shape [4], got [3]"
    assert "many=True" in messages(zs.Scorer(model).predict(values))[0]


def test_many_splits_a_column_of_matrices():
    model = mlp()
    got = (
        zs.Scorer(model)
        .predict(pa.array([X[:2].tolist(), X[2:5].tolist()]), many=True)["prediction"]
        .to_pylist()
    )
    assert_close(got[0] + got[1], [plain(model, row) for row in X[:5]])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_inputs_are_cast_to_the_models_float_type(dtype):
    model = mlp().to(dtype)
    got = zs.Scorer(model).predict(X.astype(np.float64))["prediction"].to_pylist()
    np.testing.assert_allclose(got, model(torch.from_numpy(X).to(dtype)).detach().double(), atol=1e-2)


def test_texts_are_batched_by_length_and_come_back_in_order():
    batches, texts = [], ["a" * n for n in (9, 1, 8, 2, 7, 3)]

    def lengths(text):
        batches.append([len(each) for each in text])
        return np.array(batches[-1])

    table = zs.Scorer(lengths, inputs={"text": zs.TensorSpec("string")}, batch_size=3).predict(texts)
    assert table["prediction"].to_pylist() == [9, 1, 8, 2, 7, 3]
    assert batches[-2:] == [[1, 2, 3], [7, 8, 9]]


def test_a_model_that_mixes_rows_is_warned_of():
    with pytest.warns(UserWarning, match="mixes rows"):
        zs.Scorer(nn.Softmax(dim=0)).predict(X)


def test_like_rows_need_no_second_dry_run_and_a_used_scorer_pickles():
    sizes = []
    scorer = zs.Scorer(lambda x: sizes.append(len(x)) or x)
    scorer.predict(X)
    sizes.clear()
    scorer.predict(X[:2])
    assert sizes[1:] == [
        2
    ]  # What the function closes over has changed, so one call shows that its answers have not.
    assert cloudpickle.loads(cloudpickle.dumps(scorer)).predict(X)["prediction"].to_pylist() == X.tolist()


def test_repr_and_notebook_view():
    scorer = zs.Scorer(mlp(), example=[1, 2, 3, 4])
    version = scorer.predict(X)["model_version"][0].as_py()
    for text in ("input: float32[4]", "array<float>", "auto", version):
        assert text in repr(scorer)
    assert "array&lt;float&gt;" in scorer._repr_html_()
    assert "first rows" in repr(zs.Scorer(mlp()))


def locked():
    model = mlp()
    model.lock = threading.Lock()
    return model


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: zs.Scorer(mlp().state_dict()), "load_state_dict"),
        (lambda: zs.Scorer(nn.Linear), "instance"),
        (lambda: zs.Scorer(locked()), "cannot be pickled"),
        (lambda: zs.Scorer(mlp(), batch_size=0), "batch_size must be"),
        (lambda: zs.Scorer(mlp(), on_error="skip"), "'record', 'fail'"),
        (lambda: zs.Scorer(mlp(), inputs={"x": (4,)}), "TensorSpec"),
        (lambda: zs.Scorer(mlp(), example=[1, 2]).predict(X), "example="),
        (lambda: zs.Scorer(mlp()).predict("[1, 2, 3, 4]"), "wrap a single row"),
        (lambda: zs.Scorer(Recommender()).predict({"ids": [[1]], "other": [[1, 2]]}), "'numbers'"),
    ],
)
def test_mistakes_say_what_to_do(make, advice):
    with pytest.raises(zs.ConfigError, match=advice):
        make()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_is_an_error():
    with pytest.raises(zs.ModelError, match="no GPU"):
        zs.Scorer(mlp(), device="cuda").predict(X)


def test_a_numpy_model_needs_neither_spark_nor_torch():
    code = (
        "import sys, zoo_spark_serving as zs;"
        "print(zs.Scorer(lambda x: x * 2).predict(['[1.5]'])['prediction'].to_pylist(),"
        "      'pyspark' in sys.modules, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[[3.0]] False False"
