import json
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import zoo_spark_serving as zs
from tests.composition.parts import ROWS, alone, constant, failing_on, predictions, versions
from tests.nets import Recommender, assert_close, messages, mlp
from zoo_spark_serving.codecs.base import Request
from zoo_spark_serving.processing import Argmax, Softmax, Tokenize, TopK


def test_seldons_average_example():
    ensemble = zs.Ensemble([constant([1.0, 1.0]), constant([1.0, 0.5]), constant([2.2, 0.9])])
    meta = {"puid": "p1", "tags": {"team": "a"}}
    request = {"meta": meta, "data": {"names": ["f"], "tensor": {"shape": [1, 1], "values": [3]}}}
    reply = json.loads(zs.Scorer(ensemble).predict([json.dumps(request)], reply="auto")["reply"][0].as_py())
    assert_close(reply["data"]["tensor"].pop("values"), [1.4, 0.8])
    assert reply == {
        "meta": meta,
        "status": {"code": 200, "status": "SUCCESS"},
        "data": {"names": ["t:0", "t:1"], "tensor": {"shape": [1, 2]}},
    }


def test_a_seldon_reply_keeps_its_kind_and_names_the_member_that_failed():
    scorer = zs.Scorer(zs.Ensemble({"a": lambda x: x, "b": failing_on(13, 3)}), example=[1.0])
    requests = [json.dumps({"data": {"ndarray": rows}}) for rows in ([[1], [2]], [[13]])]
    good, bad = map(json.loads, scorer.predict(requests, many=True, reply="auto")["reply"].to_pylist())
    assert good["data"]["ndarray"] == [[2], [4]]
    assert bad["status"]["status"] == "FAILURE" and "member 'b' failed" in bad["status"]["info"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, lambda outputs: np.mean(outputs, 0)),
        ({"weights": [1, 2, 5]}, lambda outputs: np.average(outputs, 0, [1, 2, 5])),
        ({"combine": "median"}, lambda outputs: np.sort(outputs, 0)[1]),
        ({"combine": lambda outputs: outputs[0] - outputs[2]}, lambda outputs: outputs[0] - outputs[2]),
    ],
)
def test_combiners(options, expected):
    models = [mlp(seed=seed) for seed in range(3)]
    table = zs.Scorer(zs.Ensemble(models, **options)).predict(ROWS)
    assert_close(predictions(table), expected([alone(model) for model in models]))
    assert str(table.schema.field("prediction").type) == "list<item: float>"


def test_a_dict_of_members_has_weights_and_outputs_by_name():
    members = {"a": constant(1.0), "b": constant(5.0)}
    assert predictions(zs.Scorer(zs.Ensemble(members, weights={"b": 3, "a": 1})).predict([0])) == [4]
    assert predictions(zs.Scorer(zs.Ensemble(members, lambda by: by["b"] - by["a"])).predict([0])) == [4]


def test_any_rank_and_dict_outputs():
    one = lambda x: {"cube": np.ones((len(x), 2, 1, 2)), "pair": (x, -x)}  # noqa: E731
    other = lambda x: {"pair": (3 * x, x), "cube": np.zeros((len(x), 2, 1, 2))}  # noqa: E731
    (got,) = predictions(zs.Scorer(zs.Ensemble([one, other])).predict([2.0]))
    assert got == {"cube": [[[0.5, 0.5]], [[0.5, 0.5]]], "pair": {"0": 4.0, "1": 0.0}}


@pytest.mark.long
@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 4)), min_size=1, max_size=6))
def test_the_vote_goes_to_the_most_weight_and_a_tie_to_the_earliest(ballots):
    tally = Counter()
    for label, weight in ballots:
        tally[label] += weight
    ensemble = zs.Ensemble([constant(label) for label, _ in ballots], "vote", [w / 10 for _, w in ballots])
    assert predictions(zs.Scorer(ensemble).predict([1.0])) == [tally.most_common(1)[0][0]]


def test_scores_vote_for_their_best_class():
    members = [constant([0.0, 1.0, 0.9]), constant([0.0, 0.1, 0.0]), lambda x: x]
    table = zs.Scorer(zs.Ensemble(members, "vote")).predict([[0, 0, 99.0], [0, 0, np.nan]])
    assert predictions(table) == [1, None] and "NaN" in messages(table)[1]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (mlp(outputs=5), "member 'b' gives size 5 on axis 1, but member 'a' gives size 3"),
        (constant([[1.0]]), "member 'b' gives rank 3 .*, but member 'a' gives rank 2"),
        (lambda x: {"y": x}, r"member 'b' gives the outputs \['y'\], but member 'a' gives one array"),
        (constant([1, 2, 3]), "member 'b' gives integers, but member 'a' gives floats"),
        (lambda x: np.zeros((7, 3)), "member 'b': the output has shape .7, 3. for a batch"),
    ],
)
@pytest.mark.parametrize("quorum", [None, 1])
def test_outputs_that_disagree_are_refused_by_the_dry_run(other, message, quorum):
    with pytest.raises(zs.ModelError, match=message):
        zs.Scorer(zs.Ensemble({"a": mlp(), "b": other}, quorum=quorum), example=ROWS[0]).predict([])


def test_outputs_that_disagree_on_one_row_cost_that_row():
    ensemble = zs.Ensemble([lambda x: x, lambda x: x[:, :2]])
    table = zs.Scorer(ensemble, inputs={"x": zs.TensorSpec("float32", (None,))}, example=[1, 2]).predict(
        [[1, 2], [1, 2, 3]]
    )
    assert predictions(table) == [[1, 2], None]
    assert "member '1' gives size 2 on axis 1, but member '0' gives size 3" in messages(table)[1]


@pytest.mark.parametrize(
    ("members", "options", "message"),
    [
        ([], {}, "at least one member"),
        (mlp(), {}, "a list or dict of models, got Sequential"),
        ({"a": "no-such-model"}, {}, "member 'a': .*does not exist"),
        ({1: abs, "1": abs}, {}, "the same name"),
        ([abs], {"combine": "avg"}, "combine must be one of"),
        ([abs], {"combine": "median", "weights": [1]}, "weights go with"),
        ([abs, abs], {"weights": [1]}, "a weight for each"),
        ({"a": abs}, {"weights": {"b": 1}}, "a weight for each"),
        ([abs, abs], {"weights": [1, -1]}, "none negative"),
        ([abs, abs], {"weights": [1, np.nan]}, "none negative"),
        ([abs, abs], {"weights": [1, 0]}, "weight 0"),
        ([abs, abs], {"quorum": 3}, "from 1 to 2"),
        (
            [zs.Scorer(abs, inputs={"x": zs.TensorSpec("float32", (size,))}) for size in (3, 4)],
            {},
            r"member '0' takes float32\[3\] and member '1' takes float32\[4\]",
        ),
    ],
)
def test_bad_arguments(members, options, message):
    with pytest.raises(zs.ConfigError, match=message):
        zs.Ensemble(members, **options)


@pytest.mark.parametrize(
    ("step", "combine", "message"),
    [(TopK(2), "mean", "postprocess of the whole"), (Argmax(list("abc")), "mean", "for labels use")],
)
def test_what_cannot_be_averaged(step, combine, message):
    with pytest.raises(zs.ModelError, match=message):
        zs.Scorer(zs.Ensemble([zs.Scorer(mlp(), postprocess=step)] * 2, combine)).predict(ROWS)


def test_a_failing_member_fails_that_row_by_name_and_spoils_no_batch():
    table = zs.Scorer(zs.Ensemble({"a": failing_on(13, 2), "b": failing_on(7, 4)})).predict([1.0, 13, 7, 2])
    assert predictions(table) == [3, None, None, 6]
    assert "member 'a' failed: ValueError: no 13" in messages(table)[1]
    assert "member 'b' failed: ValueError: no 7" in messages(table)[2]


def test_a_quorum_reweighs_those_that_answered():
    members = {"a": failing_on(13, 2), "b": failing_on(7, 4), "c": failing_on(13, 10)}
    table = zs.Scorer(zs.Ensemble(members, weights=[1, 2, 3], quorum=2)).predict([1.0, 13, 7, 3])
    assert predictions(table) == [pytest.approx(40 / 6), None, 7 * 32 / 4, 20]
    assert [versions(table)[row] for row in (0, 2)] == ["a+b+c", "a+c"]
    assert "1 of 3 members answered, and the quorum is 2: member 'a' failed" in messages(table)[1]


def test_a_quorum_does_not_hide_a_member_that_cannot_run():
    def needs_a_package(x):
        if (x == 13).any():
            import no_such_package  # noqa: F401
        return x

    with pytest.raises(zs.ModelError, match=r"member '1': .*no_such_package"):
        zs.Scorer(zs.Ensemble([abs, needs_a_package], quorum=1), example=1.0).predict([13.0])


def test_members_differ_in_names_dtypes_batch_ranges_and_steps():
    double, fixed, stepped = mlp(seed=1).double(), mlp(seed=2), mlp(seed=3)
    members = [
        double,
        torch.export.export(fixed, (torch.zeros(5, 4),)),
        zs.Scorer(stepped, preprocess=lambda batch: batch.astype(np.float64) + 1, postprocess=Softmax()),
        lambda values: values[:, :3],
    ]
    rows = ROWS.astype(np.float64)
    parts = [
        alone(double, dtype=torch.float64),
        alone(fixed),
        alone(nn.Sequential(stepped, nn.Softmax(1)), rows + 1),
    ]
    assert_close(
        predictions(zs.Scorer(zs.Ensemble(members)).predict(rows)), np.mean([*parts, rows[:, :3]], 0)
    )


@pytest.mark.parametrize("order", [("ids", "numbers"), ("numbers", "ids")])
def test_several_inputs_bind_in_the_first_members_order(order):
    model, columns = Recommender(), {"ids": [[1, 2]], "numbers": [[0.5, 4.0]]}
    members = [model, lambda items, dense: dense[:, [0, 1, 1]], lambda first, numbers: numbers[:, [0, 1, 1]]]
    table = zs.Scorer(zs.Ensemble(members)).predict({name: columns[name] for name in order})
    assert_close(predictions(table)[0], (model.alone([1, 2], [0.5, 4.0]) + np.array([1, 8, 8])) / 3)


def test_a_row_is_decoded_once_however_deep_the_nest():
    class Counting:
        name, seen = "counting", Counter()

        def decode(self, payload, options):
            self.seen[payload] += 1
            return Request([{"0": np.array(float(payload))}])

        encode = reply = decode

    inner = zs.Ensemble([lambda x: x, lambda x: 3 * x])
    scorer = zs.Scorer(zs.Ensemble([inner, inner, lambda x: 5 * x]), format=Counting(), example="9")
    scorer.predict(["8"])  # the driver also looks at the rows of a Scorer's first job
    assert predictions(scorer.predict(["1", "2"])) == [3, 6]
    assert Counting.seen[b"1"] == Counting.seen[b"2"] == 1


def test_a_members_padding_does_not_show():
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    length = zs.Scorer(
        lambda input_ids, attention_mask: np.ones_like(input_ids).sum(1), preprocess=Tokenize(words)
    )
    table = zs.Scorer(zs.Ensemble([length, constant(1)], "mean")).predict(["a a a", "a", "a a a a a", "a"])
    assert predictions(table) == [2, 1, 3, 1]


def test_another_engine_is_refused_without_a_torch_member():
    with pytest.raises(zs.ConfigError, match="cannot be used for this model"):
        zs.Scorer(zs.Ensemble([np.negative]), engine="onnx").predict(ROWS)
