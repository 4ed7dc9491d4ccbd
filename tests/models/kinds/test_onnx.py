import pickle
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import zoo_spark_serving as zs
from tests.models.packaging import ROWS, predictions
from zoo_spark_serving.models.base import Placement
from zoo_spark_serving.models.kinds.onnx import OnnxModel

WEIGHTS = np.arange(12, dtype=np.float32).reshape(4, 3)


def graph(nodes, inputs, outputs, weights=WEIGHTS):
    body = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(*spec) for spec in inputs],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(weights, "w")],
    )
    return helper.make_model(body, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def linear(shape=("batch", 4)):
    return graph([helper.make_node("MatMul", ["x", "w"], ["y"])], [("x", TensorProto.FLOAT, shape)], ["y"])


@pytest.mark.parametrize("shape", [("batch", 4), (None, 4), (-1, 4), (1, 4), (3, 4), None])
def test_any_batch_axis(shape, tmp_path):
    onnx.save(linear(shape), tmp_path / "model.onnx")
    got = predictions(zs.Scorer(tmp_path / "model.onnx"), ROWS.tolist())
    np.testing.assert_allclose(got, ROWS @ WEIGHTS, atol=1e-5)


def test_named_inputs_and_outputs_and_a_row_that_the_graph_refuses():
    nodes = [helper.make_node("Gather", ["w", "id"], ["row"]), helper.make_node("Neg", ["x"], ["minus"])]
    inputs = [("id", TensorProto.INT64, ["n"]), ("x", TensorProto.DOUBLE, ["n"])]
    scorer = zs.Scorer(OnnxModel(graph(nodes, inputs, ["row", "minus"]).SerializeToString()))
    result = scorer.predict([{"x": 2, "id": 1}, {"x": 2, "id": 99}]).to_pydict()
    assert result["prediction"] == [{"row": [3, 4, 5], "minus": -2}, None]
    assert result["error"][1]["stage"] == "model"


def test_external_weights_travel_with_the_model_and_are_saved(tmp_path):
    onnx.save(linear(), tmp_path / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    scorer = zs.Scorer(tmp_path / "m.onnx")
    (tmp_path / "w.bin").unlink()
    scorer.save(tmp_path / "saved")
    for each in scorer, zs.Scorer(tmp_path / "saved"):
        np.testing.assert_allclose(predictions(each, ROWS), ROWS @ WEIGHTS, atol=1e-5)
    with pytest.raises(zs.ConfigError, match=r"'w\.bin', which is not beside it"):
        zs.Scorer(tmp_path / "m.onnx")


def test_weights_outside_the_folder_are_not_read(tmp_path):
    model = linear()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "../w.bin")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(zs.ConfigError, match="outside its own folder"):
        zs.Scorer(tmp_path / "m.onnx")


def test_an_input_without_a_batch_axis_is_refused():
    with pytest.raises(zs.ConfigError, match=r"batch as its first axis.*x: float32\[\]"):
        OnnxModel(linear(()).SerializeToString())


@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="has CUDA")
def test_no_silent_fallback_to_the_cpu():
    recipe = OnnxModel(linear().SerializeToString())
    with pytest.raises(zs.ModelError, match="onnxruntime-gpu"):
        recipe.load(Placement("cuda:0", required=True))
    with pytest.warns(UserWarning, match="Running on the CPU"):
        recipe.load(Placement("cuda:0"))


def test_threads_follow_the_placement():
    session = OnnxModel(linear().SerializeToString())._open_session(Placement(threads=3))
    assert session.get_session_options().intra_op_num_threads == 3


def test_a_worker_needs_no_torch():
    code = (
        "import pickle, sys, numpy as np; from zoo_spark_serving.models.base import Placement;"
        "predict = pickle.load(sys.stdin.buffer).load(Placement());"
        "assert predict({'x': np.ones((1, 4), 'f')}).tolist() == [[18, 22, 26]];"
        "assert not {'torch', 'onnx'} & set(sys.modules)"
    )
    recipe = OnnxModel(linear().SerializeToString())
    subprocess.run([sys.executable, "-c", code], input=pickle.dumps(recipe), check=True)
