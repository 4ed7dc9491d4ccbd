"""Picking a model's inputs out of JSON events."""

import decimal
import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import zoo_spark_serving as zs
from zoo_spark_serving.codecs.wire import json_text
from zoo_spark_serving.core.errors import DecodeError
from zoo_spark_serving.reading.events.fields import texts_of

EVENT = {"user_id": "u1", "amount": 12.5, "age": 31, "country": "DE", "ts": 1}
TABLE = pd.DataFrame(
    {"amount": np.linspace(0, 99, 60), "age": np.arange(60) % 47 + 18, "country": ["DE", "FR", "NA"] * 20}
)
TARGET = TABLE.amount * 2 + TABLE.age + (TABLE.country == "FR") * 50


def vector(width=2, dtype="float32"):
    return zs.Scorer(lambda x: x, inputs={"x": zs.TensorSpec(dtype, (width,))})


def predictions(answers):
    return [each["predictions"][0] if "predictions" in each else each["stage"] for each in answers]


@pytest.fixture(scope="module")
def linear():
    encoding = make_column_transformer((OneHotEncoder(), ["country"]), remainder="passthrough")
    return make_pipeline(encoding, LinearRegression()).fit(TABLE, TARGET)


def as_fitted(model, **row):
    return pytest.approx(model.predict(pd.DataFrame([row])[model.feature_names_in_])[0])


@pytest.mark.parametrize(
    ("event", "fields"),
    [
        (EVENT, ["amount", "age"]),
        (dict(reversed(EVENT.items())) | {"tags": [1, "a", None], "geo": {"amount": 7}}, ["amount", "age"]),
        ({"order": {"amount": 12.5}, "user": {"age": 31, "name": "é"}}, ["order.amount", "user.age"]),
        (
            {"payload": {"before": {"amount": 1}, "after": EVENT, "op": "u"}},
            ["payload.after.amount", "payload.after.age"],
        ),
        ({"specversion": "1.0", "id": "e", "source": "/shop", "data": EVENT}, ["data.amount", "data.age"]),
        ({"order.amount": 12.5, "tags": {"user.age": 31}}, ["order.amount", "tags.`user.age`"]),
        ({"items": [{"price": 12.5}], "age": 31.0}, ["items.0.price", "age"]),
        ({"instances": [[9, 9]], "features": [12.5, 31]}, "features"),
        ({"features": [12.5, 31]}, ["features"]),
        ({"features": [12.5, 31]}, {"x": "features"}),
        ({"data": {"instances": [[12.5, 31]]}, "id": 4}, "data"),
        (b"\xef\xbb\xbf \r\n" + json.dumps(EVENT, indent=2).encode(), ["amount", "age"]),
    ],
)
def test_fields_are_found_wherever_they_stand(reader, event, fields):
    assert predictions(reader(vector(), fields)(event)) == [[12.5, 31]]


@pytest.mark.parametrize(
    ("event", "stage", "reason"),
    [
        ({"amount": 1, "user": {"agee": 3}}, "input", "expected the field 'user.age', but 'user' has 'agee'"),
        ({"amount": 1, "user": None}, "input", "but 'user' is null"),
        ({"kind": "logout"}, "input", "expected the fields 'amount', 'user.age', but the event has 'kind'"),
        ({"amount": None, "user": {"age": 3}}, "input", "field 'amount': expected a value, got null"),
        (
            {"amount": "1.5", "user": {"age": 3}},
            "input",
            "field 'amount': expected a number, got the text '1.5'",
        ),
        ({"amount": [1], "user": {"age": 3}}, "input", "got the list [1]"),
        ({"amount": 2**24 + 1, "user": {"age": 3}}, "input", "16777217, which would not be cast exactly"),
        ({"amount": 10**400, "user": {"age": 3}}, "input", "would not be cast exactly"),
        ({"amount": 1e39, "user": {"age": 3}}, "input", "would not be cast exactly"),
        (b'{"amount": 1, "amount": 2, "user": {"age": 3}}', "decode", "duplicate key 'amount'"),
        (b'{"amount": 1, "user": {"age": 3}}{"amount": 2}', "decode", "one JSON document"),
        (b'{"amount": 1, "us', "decode", "cut short"),
        (b"[1, 2]", "input", "expected an event with named fields, got a list"),
        (b"", "decode", "the message is empty"),
        (b"\0\0\0\0\x07\x04u1", "decode", "give schema_registry"),
        (None, "input", "a message without a value"),
    ],
)
def test_a_bad_event_fails_alone_and_says_why(reader, event, stage, reason):
    good = {"amount": 0.5, "user": {"age": 3}}
    before, bad, after = reader(vector(), ["amount", "user.age"])(good, event, good)
    assert before["predictions"] == after["predictions"] == [[0.5, 3]]
    assert bad["stage"] == stage and reason in bad["error"]


class TwoInputs(torch.nn.Module):
    def forward(self, ids, weight):
        return ids.sum(1) * weight


def test_each_input_gets_its_field_in_its_own_dtype(reader):
    scorer = zs.Scorer(
        TwoInputs(), inputs={"ids": zs.TensorSpec("int64", [None]), "weight": zs.TensorSpec("int64")}
    )
    events = [
        {"weight": 2, "ids": [2**60, 1]},
        {"weight": 3.0, "ids": [1, 2, 3]},
        {"weight": 0.5, "ids": [1]},
    ]
    for fields in (["weight", "ids"], {"weight": "weight", "ids": "ids"}):
        assert predictions(reader(scorer, fields)(*events)) == [2**61 + 2, 18, "input"]


def test_a_text_field_is_meant_as_it_is(reader):
    scorer = zs.Scorer(lambda texts: np.array(list(map(len, texts))), example="some text")
    texts = ["é", '{"instances": ["a", "b"]}', "", "12"]
    got = reader(scorer, ["review.body"])(*({"review": {"body": text}} for text in [*texts, 12]))
    assert predictions(got) == [*map(len, texts), "input"]


def test_a_table_model_needs_no_fields_and_still_takes_requests(reader, linear):
    expected = as_fitted(linear, **EVENT)
    cells = {name: EVENT[name] for name in TABLE}
    got = reader(linear)(
        EVENT | {"data": {"ndarray": "x"}, "inputs": [{"deep": None}], "uri": "/checkout"},
        {name.upper(): value for name, value in EVENT.items()},
        {"dataframe_records": [cells, cells]},
        {name: [value, value] for name, value in cells.items()},
        EVENT | {"age": "31"},
        EVENT | {"age": [31]},
    )
    assert [each.get("predictions") for each in got] == [[expected]] * 2 + [[expected] * 2] * 2 + [None] * 2
    assert all("'age'" in each["error"] for each in got[-2:])


@pytest.mark.parametrize(
    "fields",
    ["payload.after", ["payload.after"], [f"payload.after.{name}" for name in ("country", "age", "amount")]],
)
def test_a_table_model_in_debeziums_envelope(reader, linear, fields):
    change, deletion = reader(linear, fields)({"payload": {"after": EVENT}}, {"payload": {"after": None}})
    assert change["predictions"] == [as_fitted(linear, **EVENT)]
    assert deletion["stage"] == "input" and "'payload.after'" in deletion["error"]


@pytest.mark.long
@pytest.mark.parametrize("as_table", [True, False])
def test_a_null_is_a_missing_value_and_an_absent_field_only_if_it_is_optional(reader, as_table):
    rows = TABLE[["amount", "age"]] if as_table else TABLE[["amount", "age"]].to_numpy()
    trees, line = (kind().fit(rows, TARGET) for kind in (HistGradientBoostingRegressor, LinearRegression))
    events = {"amount": 12.5}, {"amount": 12.5, "age": None}, {"other": 1, "kind": "x"}
    fields = None if as_table else ["amount", "age"]
    row = pd.DataFrame({"amount": [12.5], "age": [math.nan]})
    expected = pytest.approx(trees.predict(row if as_table else row.to_numpy())[0])
    assert predictions(strict := reader(trees, fields)(*events)) == ["input", expected, "input"]
    assert "optional=['age']" in strict[0]["error"]
    assert predictions(reader(trees, fields, optional=["age"])(*events)) == [expected, expected, "input"]
    with pytest.raises(zs.ConfigError, match="did you mean 'age'"):
        reader(trees, fields, optional=["agee"])
    refused = reader(line, fields, optional=["age"])(*events)
    assert predictions(refused) == ["input"] * 3 and "no value for 'age'" in refused[0]["error"]


def test_kept_fields_come_back_as_they_were_sent(reader):
    kept = {"id": 2**70, "name": 'é "\n', "geo": {"at": [1.5, None]}, "flag": False, "ratio": math.inf}
    score = reader(vector(), ["amount", "age"], [*kept, "user.tier", "absent"])
    good, bad, junk = score(EVENT | kept | {"user": {"tier": "gold"}}, {"id": 7}, b"{bad")
    assert good.items() >= (kept | {"tier": "gold", "absent": None, "predictions": [[12.5, 31]]}).items()
    assert (bad["id"], bad["stage"], junk["id"], junk["stage"]) == (7, "input", None, "decode")
    (answer,) = reader(vector(), keep={"request": "meta.puid"})(
        {"meta": {"puid": "p"}, "data": {"ndarray": [[1, 2]]}}
    )
    assert (answer["request"], answer["predictions"]) == ("p", [[1, 2]])


def test_a_routing_key_may_be_a_field_and_a_shadow_shows(reader):
    def times(factor):
        def model(x):
            if factor < 0 and (x == 0).any():
                raise ValueError("zero")
            return x * factor

        return zs.Scorer(model, inputs={"x": zs.TensorSpec("float32", (2,))})

    per_country = zs.PerKey({"DE": times(1), "49": times(2)}, key="user.country")
    events = [EVENT | {"user": {"country": country}} for country in ("DE", 49, "FR")]
    assert predictions(reader(per_country, ["amount", "age"])(*events))[:2] == [[12.5, 31], [25, 62]]
    good, zero, bad = reader(zs.Shadow(times(1), times(-1)), ["amount", "age"])(EVENT, EVENT | {"age": 0}, {})
    assert (good["predictions"], good["shadow"]) == ([[12.5, 31]], [{"prediction": [-12.5, -31]}])
    assert zero["predictions"] == [[12.5, 0]] and "zero" in zero["shadow"][0]["error"] and "shadow" not in bad


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fields": ["a", "b", "c"]}, r"one vector of 3 numbers, but the model takes x: float32\[2\]"),
        ({"fields": {"y": "a", "z": "b"}}, "do not match the model's"),
        ({"fields": []}, "fields is empty"),
        ({"fields": ["a", 3]}, "fields must be"),
        ({"fields": ["a..b", "c"]}, "expected a field's name"),
        ({"keep": ["id", "data.id"]}, "two fields called 'id'.*--keep data_id=data.id"),
        ({"keep": "error"}, "two fields called 'error'"),
    ],
)
def test_fields_that_cannot_work_are_refused_at_the_start(reader, arguments, message):
    with pytest.raises(zs.ConfigError, match=message):
        reader(vector(), **arguments)


def test_a_table_models_missing_column_is_named_at_the_start(reader, linear):
    with pytest.raises(zs.ConfigError, match="needs the column 'country'"):
        reader(linear, ["amount", "user.age"])


SCALARS = st.one_of(
    st.none(), st.booleans(), st.text(max_size=2), st.floats(), st.integers(-3, 3),
    st.sampled_from([2**24 + 1, 2**53 + 1, 2**63, 2**64, -(2**63) - 1, 2.0**53, 1e39]),
)  # fmt: skip
VALUES = SCALARS | st.lists(SCALARS | st.floats(-9, 9), min_size=2, max_size=2)


@pytest.fixture(scope="module")
def readers(reader, linear):
    tensors = [
        reader(vector(2, dtype), fields)
        for dtype in ("float32", "int64")
        for fields in (["age", "amount"], "age")
    ]
    return [*tensors, reader(linear)]


@pytest.mark.long
@given(
    st.lists(
        st.fixed_dictionaries({"amount": st.integers(0, 9) | VALUES, "age": VALUES}), min_size=2, max_size=5
    )
)
def test_no_events_outcome_depends_on_its_neighbours(readers, events):
    def outcomes(answers):
        return [
            json.dumps(float(f"{round(each, 6):.10g}") if type(each) is float else each)
            for each in predictions(answers)
        ]

    events = [each | {"country": "DE"} for each in events]
    for score in readers:
        assert outcomes(score(*events)) == outcomes([score(each)[0] for each in events])


PIECES = st.sampled_from(
    [
        b'{"a":1}',
        b'{"a":1,"a":2}',
        b'{"a":{"b":1,"b" :1}}',
        b'{"a":"\\":{"}',
        b'{"a":"\\\\"}',
        b'{"a":NaN}',
        b'"',
        b"null",
        b'{"a":18446744073709551616}',
        b'{"a":9223372036854775808}',
        b'{"a":-9223372036854775809}',
        b"[" * 9 + b"]" * 9,
        b'{"a":[{"b":1},{"b":2}]}',
        b'{"a":1e999}',
        b"",
        b"{",
        b"}",
        b"7",
    ]
)


@given(st.lists(PIECES | st.lists(PIECES, max_size=2).map(b"".join), max_size=6))
def test_parsing_many_at_once_equals_parsing_each(payloads):
    limits = zs.Limits(max_nesting=8)

    def alone(payload):
        try:
            return json_text.parse(payload, limits)
        except DecodeError as error:
            return error

    assert repr(json_text.parse_each(payloads, limits)) == repr(list(map(alone, payloads)))


@pytest.mark.parametrize("dtype", [int, float])
def test_a_whole_number_is_spelt_as_the_encoder_saw_it(reader, dtype):
    known = pd.DataFrame({"plan": [3, 5, 7], "pay": 1.0}).astype({"plan": dtype})
    spelt = FunctionTransformer(lambda frame: frame.assign(tier=frame.plan.astype(str)))
    tiers = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["tier"]))
    model = make_pipeline(spelt, tiers, LinearRegression()).fit(known, [10, 20, 90])
    events = {"plan": 7, "pay": 1}, {"plan": 3, "pay": 1.5}
    assert predictions(reader(model)(*events)) == pytest.approx([90, 10])


def test_a_whole_number_that_nothing_proves_is_a_question(reader):
    def lengths(frame):
        return frame.astype(str).apply(lambda column: column.str.len())

    known = pd.DataFrame({"plan": [3.0, 50.0, 700.0]})
    model = make_pipeline(FunctionTransformer(lengths), LinearRegression()).fit(known, [1, 2, 3])
    with pytest.raises(zs.ConfigError, match=r"tell 3 from 3\.0 in the column 'plan'.*example="):
        reader(model)
    assert predictions(reader(zs.Scorer(model, example={"plan": 3.0}))({"plan": 50})) == pytest.approx([2])


@pytest.mark.parametrize(
    ("other", "text"), [(1, "1"), (None, "null"), (float("nan"), "NaN"), (2**70, str(2**70))]
)
def test_a_kept_decimal_is_a_number_whatever_stands_beside_it(other, text):
    (written,) = texts_of([{"a": decimal.Decimal("1.50"), "b": other}], True)
    assert (written.decode() if isinstance(written, bytes) else written) == f'{{"a":1.50,"b":{text}}}'
