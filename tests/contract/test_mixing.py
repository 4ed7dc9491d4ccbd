"""A row's answer does not depend on its neighbours."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn

import zoo_spark_serving as zs
from tests.nets import assert_close, mlp, plain
from zoo_spark_serving.processing import Softmax, TopK

SEQUENCES = np.random.default_rng(0).standard_normal((9, 5, 4)).astype(np.float32)
VECTORS = SEQUENCES[:, 0]


class First(nn.Module):
    def __init__(self, layer, arguments=1):
        super().__init__()
        self.layer, self.arguments = layer, arguments

    def forward(self, x):
        return self.layer(*[x] * self.arguments)[0]


def answers(table):
    return table["prediction"].to_pylist()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: First(nn.LSTM(4, 3)), "LSTM 'layer', which lacks batch_first=True"),
        (
            lambda: First(nn.MultiheadAttention(4, 2), 3),
            "MultiheadAttention 'layer', which lacks batch_first",
        ),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8), "'self_attn', which lacks batch_first"),
        (lambda: nn.BatchNorm1d(5, track_running_stats=False), "no running statistics"),
        (lambda: nn.Sequential(nn.Linear(4, 2), nn.Softmax(0)), r"Softmax '1', which works along the batch"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"inputs": {"x": zs.TensorSpec("float32", (5, 4))}}])
def test_a_module_that_mixes_rows_is_scored_row_by_row(make, cause, options):
    model = make().eval()
    with pytest.warns(UserWarning, match=f"mixes rows.*{cause}.*one row at a time"):
        table = zs.Scorer(model, **options).predict(SEQUENCES)
    assert_close(answers(table), [plain(model, row) for row in SEQUENCES])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / x.max(),
        lambda x: x - x.mean(0),
        lambda x: x + 1e-3 * x.mean(),
        lambda x: np.cumsum(x, 0),
        lambda x: x[::-1],
        lambda x: np.sort(x, 0),
        lambda x: x / len(x),
        lambda x: x > np.median(x, 0),
    ],
)
@pytest.mark.parametrize("place", ["model", "preprocess", "postprocess", "member"])
def test_mixing_is_found_wherever_it_is(function, place):
    if place in ("model", "member"):
        scorer = zs.Scorer(function if place == "model" else zs.Split([function], key=None))
    else:
        scorer = zs.Scorer(lambda x: x, **{place: function})
    with pytest.warns(UserWarning, match="mixes rows"):
        table = scorer.predict(VECTORS)
    assert_close(answers(table), [function(row[None])[0] for row in VECTORS])


def test_mixing_is_found_without_rows_and_behind_a_label(spark):
    scorer = zs.Scorer(lambda x: x + 1e-2 * x.mean(0), example=[9.0, 1.0], postprocess=TopK(1))
    with pytest.warns(UserWarning, match="mixes rows"):
        scorer.udf()
    scorer = zs.Scorer(lambda x: x - x.min(), example=1.0)
    with pytest.warns(UserWarning, match="mixes rows"):
        scored = spark.range(6).select(scorer.udf()("id").alias("r"))
    assert [row.r.prediction for row in scored.collect()] == [0] * 6


def test_a_batch_size_for_a_model_that_mixes_rows_is_refused_unless_that_is_meant():
    def model(x):
        return x - x.min()

    with pytest.raises(zs.ConfigError, match=r"mixes rows.*batch_size=1.*deterministic=False"):
        zs.Scorer(model, batch_size=3).predict([1.0, 2.0, 4.0])
    assert answers(zs.Scorer(zs.Model(model, deterministic=False)).predict([1.0, 2.0, 4.0])) == [0, 1, 3]


@pytest.mark.parametrize("noise", [lambda r, x: x + r.random(x.shape), lambda r, x: r.random(len(x)) > 0.5])
def test_a_random_model_is_told_apart_and_stays_batched(noise):
    random, sizes = np.random.default_rng(1), []
    scorer = zs.Scorer(lambda x: sizes.append(len(x)) or noise(random, x))
    with pytest.warns(UserWarning, match="is random") as caught:
        scorer.predict(VECTORS)
    assert not any("mix" in str(warning.message) for warning in caught)
    assert sizes[-1] > 1


@pytest.mark.parametrize(
    ("make", "rows"),
    [
        (lambda: mlp(), VECTORS),
        (lambda: mlp().half(), VECTORS),
        (lambda: mlp().bfloat16(), VECTORS),
        (lambda: First(nn.LSTM(4, 3, batch_first=True)), SEQUENCES),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), SEQUENCES),
        (lambda: nn.Sequential(nn.Conv1d(5, 3, 2), nn.BatchNorm1d(3), nn.Dropout()), SEQUENCES),
        (lambda: lambda x: np.sqrt(np.abs(x)).squeeze(), VECTORS),
        (lambda: lambda x: [{"a": v, "b": -v} if v > 0 else {"b": -v, "a": v} for v in x[:, 0]], VECTORS),
        (lambda: zs.Ensemble([torch.export.export(mlp(), (torch.zeros(5, 4),)), mlp()]), VECTORS),
        (lambda: zs.Scorer(mlp(), postprocess=[Softmax(), TopK(2)]), VECTORS),
    ],
)
def test_sound_models_get_no_warning(make, rows):
    scorer = zs.Scorer(make())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert scorer.predict(rows)["prediction"].null_count == 0


def test_a_list_of_two_outputs_is_not_taken_for_two_rows():
    table = zs.Scorer(lambda x: [x[:, 0], x[:, 1] * 100], batch_size=2).predict([[1, 2], [3, 4]])
    assert [list(row.values()) for row in answers(table)] == [[1, 200], [3, 400]]


def test_a_reused_output_buffer_does_not_change_earlier_rows():
    import pyarrow as pa

    buffer = np.zeros(8)
    scorer = zs.Scorer(lambda x: np.multiply(x, 2, out=buffer[: len(x)]), postprocess=pa.array, batch_size=1)
    assert answers(scorer.predict([0.0, 1.0, 2.0, 3.0])) == [0, 2, 4, 6]
