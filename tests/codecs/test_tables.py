"""Requests that hold tables, for table models and for models of tensors."""

import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import zoo_spark_serving as zs
from tests.codecs.protos import infer_outputs, infer_request, infer_response, seldon_document, seldon_message
from tests.codecs.samples import b64, ipc
from zoo_spark_serving.codecs.base import DecodeOptions
from zoo_spark_serving.codecs.detection import may_have_names, read

NAMES = ["pclass", "name", "age", "fare"]
ROWS = st.tuples(
    st.integers(1, 3),
    st.sampled_from(["ann", "007", "é", None]),
    st.none() | st.floats(0, 90),
    st.integers(0, 500) | st.floats(0, 500),
)
SCALARS = {"a": zs.TensorSpec("float64"), "b": zs.TensorSpec("float64")}
VECTOR = {"x": zs.TensorSpec("float64", (2,))}


def frame_of(rows):
    frame = pd.DataFrame(rows, columns=NAMES).astype({"name": object, "age": float, "fare": float})
    return frame.assign(name=frame["name"].where(frame["name"].notna(), np.nan))


@pytest.fixture(scope="module")
def pipeline():
    rows = [(1, "ann", 30, 80), (2, "007", None, 9.5), (3, "é", 4, 7), (3, None, 60, 20)]
    columns = make_column_transformer(
        (OneHotEncoder(), ["name"]), (SimpleImputer(), ["pclass", "age", "fare"])
    )
    return make_pipeline(columns, LogisticRegression(max_iter=1000)).fit(
        frame_of(rows), ["yes", "no", "yes", "no"]
    )


@pytest.fixture(scope="module")
def probabilities(pipeline):
    return zs.Scorer(zs.Model(pipeline, method="predict_proba"))


def table_requests(names, rows):
    """The same table in each way that names its columns."""
    rows = [list(row) for row in rows]
    records = [dict(zip(names, row, strict=True)) for row in rows]
    columns = {name: [record[name] for record in records] for name in names}
    types = {name: {type(each) for each in column} for name, column in columns.items()}
    datatypes = {
        name: "BYTES" if str in kinds else "INT64" if kinds == {int} else "FP64"
        for name, kinds in types.items()
    }
    inputs = [
        {"name": name, "shape": [len(rows), 1], "datatype": datatypes[name], "data": columns[name]}
        for name in names
    ]
    documents = {
        "split": {"dataframe_split": {"columns": names, "index": list(range(len(rows))), "data": rows}},
        "records": {"dataframe_records": records},
        "seldon": {"data": {"names": names, "ndarray": rows}},
        "kserve records": {"inputs": [columns]},
        "kserve labelled rows": {"inputs": [{name: dict(enumerate(each)) for name, each in columns.items()}]},
        "mlflow inputs": {"inputs": records},
        "instances": {"instances": records},
        "columns": {"inputs": columns},
        "kserve-v2": {"inputs": inputs},
    }
    requests = {way: json.dumps(document).encode() for way, document in documents.items()}
    requests |= {"seldon-protobuf": seldon_message(documents["seldon"]), "arrow": ipc(pa.table(columns))}
    if not any({str, type(None)} <= kinds for kinds in types.values()):
        dtypes = {"BYTES": object, "INT64": np.int64, "FP64": np.float64}
        tensors = {name: np.array(each, dtypes[datatypes[name]]) for name, each in columns.items()}
        requests |= {
            "kserve raw": infer_request(tensors),
            "kserve contents": infer_request(tensors, raw=False),
        }
    return requests


def results(scorer, requests, column="prediction", **options):
    table = scorer.predict(list(requests.values()), **options)
    assert dict(zip(requests, table["error"].to_pylist(), strict=True)) == dict.fromkeys(requests)
    return dict(zip(requests, table[column].to_pylist(), strict=True))


def error_of(scorer, document, **options):
    payload = document if isinstance(document, bytes) else json.dumps(document)
    return scorer.predict([payload], **options)["error"][0]["message"].as_py()


@settings(max_examples=25)
@given(st.lists(ROWS, min_size=1, max_size=3), st.permutations(range(4)))
def test_every_format_gives_the_librarys_answer(pipeline, probabilities, rows, order):
    requests = table_requests([NAMES[at] for at in order], [[row[at] for at in order] for row in rows])
    for key, value in [
        ("instances", rows),
        ("inputs", rows),
        ("data", {"ndarray": rows}),
        ("dataframe_split", {"data": rows}),
    ]:
        requests[f"{key} without names"] = json.dumps({key: value}).encode()
    expected = pipeline.predict_proba(frame_of(rows))
    for way, actual in results(probabilities, requests, many=True).items():
        np.testing.assert_allclose(actual, expected, rtol=1e-9, err_msg=way)


@pytest.mark.parametrize("inputs", [SCALARS, None], ids=["declared", "learnt"])
def test_columns_reach_named_inputs(inputs):
    requests = table_requests(["b", "a"], [[1, 5]])
    for way, payload in requests.items():
        if inputs or way not in ("kserve-v2", "arrow"):  # Their spare axis stays in a learnt signature.
            assert results(zs.Scorer(lambda a, b: a - b, inputs=inputs), {way: payload}) == {way: 4}


def test_columns_fill_one_vector_in_one_order_also_among_many_rows():
    ways = ["split", "records", "seldon", "seldon-protobuf", "kserve records", "mlflow inputs"]
    for way in ways:
        rows = [table_requests(["a", "b"], [[n, 1]])[way] for n in range(1, 12)]
        rows += [table_requests(["b", "a"], [[1, n]])[way] for n in range(1, 12)]
        if way == "split":  # without an index, a template takes them
            rows = [row.replace(b'"index": [0], ', b"") for row in rows]
        scorer = zs.Scorer(lambda x: x[:, 0] - x[:, 1], inputs=VECTOR, example=rows[0])
        assert scorer.predict(rows)["prediction"].to_pylist() == [*range(11)] * 2, way


def test_a_mixed_row_reaches_inputs_by_order():
    inputs = {"n": zs.TensorSpec("int64"), "s": zs.TensorSpec("string")}
    scorer = zs.Scorer(lambda n, s: n + np.array([len(each) for each in s]), inputs=inputs)
    rows = scorer.predict(['{"instances": [[3, "male"]]}', '{"instances": [[null, "male"]]}']).to_pylist()
    assert rows[0]["prediction"] == 7 and "null" in rows[1]["error"]["message"]


def test_a_list_is_a_cell_where_the_input_is_a_vector():
    scorer = zs.Scorer(lambda x: x.sum(axis=1), inputs=VECTOR)
    requests = {
        "records": '{"dataframe_records": [{"x": [1, 2]}]}',
        "split": '{"dataframe_split": {"columns": ["x"], "data": [[[1, 2]]]}}',
        "mlflow inputs": '{"inputs": [{"x": [1, 2]}]}',
        "kserve records": '{"inputs": [{"x": [[1, 2]]}]}',
    }
    assert results(scorer, requests) == dict.fromkeys(requests, 3)
    table = zs.Scorer(zs.Model(lambda frame: frame["x"].map(sum), takes="table"), example={"x": [1.0, 2.0]})
    requests["seldon"] = '{"data": {"names": ["x"], "ndarray": [[1, 2]]}}'
    assert results(table, requests) == dict.fromkeys(requests, 3)


def test_a_model_fitted_on_an_array():
    scorer = zs.Scorer(LinearRegression().fit([[0, 0], [1, 0], [0, 1]], [0, 10, 1]))
    requests = {
        "numbered": '{"dataframe_split": {"columns": [0, 1], "data": [[4, 2]]}}',
        "tensor": '{"data": {"tensor": {"shape": [1, 2], "values": [4, 2]}}}',
        "kserve": '{"inputs": [{"name": "input-0", "shape": 2, "datatype": "FP32", "data": [4, 2]}]}',
    }
    assert results(scorer, requests) == pytest.approx(dict.fromkeys(requests, 42))


def test_mlflows_own_parser_and_writer_agree():
    server = pytest.importorskip("mlflow.pyfunc.scoring_server")
    from mlflow.types import ColSpec, Schema

    def model(frame):
        return pd.DataFrame(
            {"size": frame["blob"].map(len), "blob": frame["blob"], "n": frame["n"].fillna(-1.0)}
        )

    scorer = zs.Scorer(zs.Model(model, takes="table"), example={"n": 1.5, "blob": b"a"})
    schema = Schema([ColSpec("double", "n"), ColSpec("binary", "blob")])
    for request in (
        {"dataframe_records": [{"blob": b64(b"\xff\0")}, {"n": 2, "blob": ""}]},
        {"dataframe_split": {"columns": ["blob", "n"], "data": [[b64(b"abc"), None]]}},
    ):
        server.predictions_to_json(
            model(server.infer_and_parse_data(request, schema)), expected := io.StringIO()
        )
        reply = results(scorer, {"": request}, "reply", many=True, reply="auto")[""]
        assert json.loads(reply) == json.loads(expected.getvalue().replace("\\n", ""))


def test_labels_are_answered_in_kind(pipeline):
    requests = table_requests(NAMES, [(1, "ann", 30, 80), (2, "007", None, 9.5)])
    replies = results(zs.Scorer(pipeline), requests, "reply", many=True, reply="auto")
    for way in ("split", "records", "kserve records", "mlflow inputs", "instances"):
        assert json.loads(replies[way]) == {"predictions": ["yes", "no"]}
    assert json.loads(replies["seldon"])["data"]["ndarray"] == ["yes", "no"]
    assert seldon_document(replies["seldon-protobuf"])["data"]["ndarray"] == ["yes", "no"]
    assert json.loads(replies["kserve-v2"])["outputs"][0]["data"] == ["yes", "no"]
    assert infer_outputs(replies["kserve raw"]) == {"output0": [b"yes", b"no"]}


def test_structs_with_nulls_are_answered_in_kind():
    def model(frame):
        known = frame["a"] > 0
        return pd.DataFrame(
            {
                "label": pd.Series("x", frame.index, object).where(known),
                "count": frame["a"].astype("Int64").where(known),
                "score": (frame["a"] / 10).astype("Float32").where(known),
                "day": pd.Series(pd.Timestamp("2024-05-06"), frame.index)
                .astype("datetime64[us]")
                .where(known),
            }
        )

    scorer = zs.Scorer(zs.Model(model, takes="table"), example={"a": 1.0, "b": 1.0})
    requests = table_requests(["a", "b"], [[1, 0], [0, 0]])
    refused = scorer.predict([requests.pop("kserve raw")], many=True, reply="auto").to_pylist()[0]
    assert "'label' holds a null" in infer_response(refused["reply"]).parameters["error"].string_param
    del requests["kserve contents"]
    replies = results(scorer, requests, "reply", many=True, reply="auto")
    first = {"label": "x", "count": 1, "score": 0.1, "day": "2024-05-06T00:00:00.000000"}
    columns = {name: [value, None] for name, value in first.items()}
    assert (
        json.loads(replies["split"])
        == json.loads(replies["instances"])
        == {"predictions": [first, dict.fromkeys(first)]}
    )
    assert json.loads(replies["columns"])["outputs"] == columns
    assert (
        json.loads(replies["seldon"])["jsonData"]
        == seldon_document(replies["seldon-protobuf"])["jsonData"]
        == columns
    )
    outputs = json.loads(replies["kserve-v2"])["outputs"]
    assert {each["name"]: each["data"] for each in outputs} == columns
    assert [each["datatype"] for each in outputs] == ["BYTES", "INT64", "FP32", "BYTES"]
    assert pa.ipc.open_stream(replies["arrow"]).read_all()["count"].to_pylist() == [1, None]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"dataframe_split": {"columns": NAMES, "data": [[1, "ann", 3]]}}, "each of the 4 columns, got 3"),
        ({"dataframe_split": {"columns": NAMES, "rows": []}}, "needs 'data'"),
        ({"dataframe_split": {"columns": ["age", "age"], "data": [[1, 2]]}}, "each column once"),
        ({"dataframe_records": [{"pclass": 1, "name": "ann", "age": 1}]}, "needs the column 'fare'"),
        ({"dataframe_records": [dict.fromkeys(NAMES)] * 5}, "a request with 5"),
        ({"inputs": {name: [None] * 5 for name in NAMES}}, "a request with 5"),
        ({"inputs": [{"age": [1, 2], "fare": [1]}]}, "the same rows in every column"),
        ({"data": {"names": NAMES[:3], "ndarray": [[1, "ann", 3, 4]]}}, "each of the 3 columns, got 4"),
        ({"data": {"names": NAMES[:3], "tensor": {"shape": [1, 4], "values": [1] * 4}}}, "3 column names"),
        (
            {"inputs": [{"name": "x", "shape": [1, 2**27, 0], "datatype": "FP32", "data": []}]},
            "max_payload_bytes",
        ),
        (
            {"inputs": [{"name": "age", "shape": [2], "datatype": "INT8", "data": [0.5, None]}]},
            "int8 but holds 0.5",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_table_says_why(probabilities, request_, message):
    assert message in error_of(probabilities, request_)


def test_limits_count_cells(pipeline):
    scorer = zs.Scorer(pipeline, limits=zs.Limits(max_elements=11, max_payload_bytes=4000))
    for way, payload in table_requests(NAMES, [(1, "ann", 30, 80)] * 3).items():
        assert "max_elements" in error_of(scorer, payload, many=True), way
    assert "max_elements" in error_of(scorer, {"dataframe_records": [{"age": [1] * 12, "fare": 1}]})
    with pytest.raises(zs.DecodeError, match="a null for each absent key"):
        zs.decode(json.dumps({"dataframe_records": [{n: 1} for n in range(99)]}), limits=zs.Limits(4000))


def test_inputs_that_are_called_like_an_envelope_stay_plain_json():
    for name in ("dataframe_records", "dataframe_split"):
        assert zs.decode(json.dumps({name: [[1, 2]]}))[0][name].tolist() == [[1, 2]]


def test_a_text_model_reads_mlflow_and_a_bytes_model_when_told_to():
    payload = json.dumps({"dataframe_records": [{"x": b64(b"hi")}]})
    text, binary = ({"x": zs.TensorSpec(dtype)} for dtype in ("string", "bytes"))
    assert zs.decode(payload, inputs=text)[0]["x"] == b64(b"hi")
    assert zs.decode(payload, inputs=binary)[0]["0"] == payload.encode()
    assert zs.decode(payload, "mlflow", inputs=binary)[0]["x"] == b"hi"


def test_the_driver_settles_the_order_of_a_vectors_columns():
    """Else each worker would go by the first row that it meets."""
    for way, payload in table_requests(["a", "b"], [[1, 2]]).items():
        if read(payload, None, DecodeOptions(inputs=VECTOR))[1].columns:
            assert may_have_names(payload) and may_have_names(
                b64(payload) if "proto" in way else payload.decode()
            ), way
    assert not may_have_names(zs.encode({"x": [[1, 2]]}, "kserve-v2")) and not may_have_names("[1, 2]")
