"""Checking indices inside a graph. ONNX Runtime's CPU Gather refuses one out of range; its CUDA one answers zeros."""

from __future__ import annotations

from typing import Any

from ....core.errors import require

OUT_OF_RANGE = "zs_indices_out_of_range"
"""The start of the added outputs' names. Each counts the bad indices of one Gather."""

_OLDEST_OPSET = 9  # before it, Less takes no integers


def with_index_checks(model: Any) -> Any:
    """In place. It covers the main graph, and not the bodies of loops, branches and functions."""
    onnx, graph = require("onnx", "onnx"), model.graph
    if any(each.domain in ("", "ai.onnx") and each.version < _OLDEST_OPSET for each in model.opset_import):
        return model
    fixed = {each.name for each in graph.initializer}
    fixed |= {node.output[0] for node in graph.node if node.op_type == "Constant"}
    gathers = [
        node
        for node in graph.node
        if node.op_type in ("Gather", "GatherElements") and node.input[1] not in fixed
    ]
    for number, node in enumerate(gathers):
        name = f"{OUT_OF_RANGE}_{number}"
        graph.node.extend(_counting_nodes(onnx, node, name))
        graph.output.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, []))
    return model


def _counting_nodes(onnx: Any, gather: Any, name: str) -> list[Any]:
    nodes: list[Any] = []

    def add(operator: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or f"{name}/{len(nodes)}"
        nodes.append(onnx.helper.make_node(operator, list(inputs), [output], **attributes))
        return output

    def number(value: int) -> str:
        return add("Constant", value=onnx.helper.make_tensor("", onnx.TensorProto.INT64, [], [value]))

    axis = next((each.i for each in gather.attribute if each.name == "axis"), 0)
    size = add("Gather", add("Shape", gather.input[0]), number(axis))
    indices = add("Cast", gather.input[1], to=onnx.TensorProto.INT64)
    too_low = add("Less", indices, add("Sub", number(0), size))
    bad = add("Or", too_low, add("Not", add("Less", indices, size)))
    add("ReduceSum", add("Cast", bad, to=onnx.TensorProto.FLOAT), output=name, keepdims=0)
    return nodes
