"""Binary messages written and read by the protobuf library: tritonclient's classes, and Seldon's built here."""

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory, struct_pb2
from tritonclient import grpc as triton
from tritonclient.utils import np_to_triton_dtype

# From Seldon Core's prediction.proto and TensorFlow's tensor.proto. A star marks a repeated field.
_MESSAGES = {
    "SeldonMessage": "Status status 1, Meta meta 2, DefaultData data 3, bytes binData 4, string strData 5, "
    "google.protobuf.Value jsonData 6",
    "Status": "int32 code 1, string info 2, string reason 3, StatusFlag status 4",
    "Meta": "string puid 1, *Meta.TagsEntry tags 2, *Meta.RoutingEntry routing 3",
    "DefaultData": "*string names 1, Tensor tensor 2, google.protobuf.ListValue ndarray 3, TensorProto tftensor 4",
    "Tensor": "*int32 shape 1, *double values 2",
    "TensorProto": "DataType dtype 1, Shape tensor_shape 2, bytes tensor_content 4, *float float_val 5, "
    "*bytes string_val 8, *int64 int64_val 10",
    "Shape": "*Dim dim 2",
    "Dim": "int64 size 1",
}
_META_MAPS = {"TagsEntry": "google.protobuf.Value", "RoutingEntry": "int32"}
_ENUMS = {
    "StatusFlag": {"SUCCESS": 0, "FAILURE": 1},
    "DataType": {"DT_INVALID": 0, "DT_FLOAT": 1, "DT_DOUBLE": 2, "DT_STRING": 7, "DT_INT64": 9},
}
_CONTENTS = {
    "BOOL": "bool", "INT8": "int", "INT16": "int", "INT32": "int", "INT64": "int64", "UINT8": "uint",
    "UINT16": "uint", "UINT32": "uint", "UINT64": "uint64", "FP32": "fp32", "FP64": "fp64", "BYTES": "bytes",
}  # fmt: skip


def _add_fields(message, fields):
    for kind, name, number in map(str.split, fields.split(", ")):
        field = message.field.add(name=name, number=int(number))
        field.label = field.LABEL_REPEATED if kind.startswith("*") else field.LABEL_OPTIONAL
        if (kind := kind.lstrip("*")).islower():
            field.type = getattr(field, f"TYPE_{kind.upper()}")
        else:
            field.type, field.type_name = (
                field.TYPE_ENUM if kind in _ENUMS else field.TYPE_MESSAGE,
                f".{kind}",
            )


def _seldon_classes():
    """Protobuf 4.24 crashes if the class of an inner message has been garbage collected, so all are kept."""
    file = descriptor_pb2.FileDescriptorProto(
        name="seldon.proto", syntax="proto3", dependency=[struct_pb2.DESCRIPTOR.name]
    )
    for name, values in _ENUMS.items():
        file.enum_type.add(name=name, value=[{"name": word, "number": code} for word, code in values.items()])
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        _add_fields(message, fields)
        for entry, kind in _META_MAPS.items() if name == "Meta" else ():
            _add_fields(
                message.nested_type.add(name=entry, options={"map_entry": True}),
                f"string key 1, {kind} value 2",
            )
    pool = descriptor_pool.Default()
    pool.Add(file)
    names = [*_MESSAGES, *(f"Meta.{entry}" for entry in _META_MAPS)]
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in names}


_CLASSES = _seldon_classes()
SeldonMessage = _CLASSES["SeldonMessage"]


def seldon_message(document):
    return json_format.ParseDict(document, SeldonMessage()).SerializeToString(deterministic=True)


def seldon_document(data):
    return json_format.MessageToDict(SeldonMessage.FromString(data))


def infer_request(tensors, raw=True, classes=None, id=""):
    request = triton.service_pb2.ModelInferRequest(model_name="m", id=id)
    for name, tensor in tensors.items():
        datatype = np_to_triton_dtype(tensor.dtype)
        entry = request.inputs.add(name=name, datatype=datatype, shape=tensor.shape)
        if raw:
            given = triton.InferInput(name, tensor.shape, datatype).set_data_from_numpy(tensor)
            request.raw_input_contents.append(given._get_content())
        else:
            values = [each.encode() if isinstance(each, str) else each for each in tensor.ravel().tolist()]
            getattr(entry.contents, f"{_CONTENTS[datatype]}_contents").extend(values)
    for name, count in (classes or {}).items():
        request.outputs.append(triton.InferRequestedOutput(name, class_count=count)._get_tensor())
    return request.SerializeToString()


def infer_response(data):
    return triton.service_pb2.ModelInferResponse.FromString(data)


def infer_outputs(data):
    """Each output as nested lists."""
    response = infer_response(data)
    if response.raw_output_contents:
        return {
            each.name: triton.InferResult(response).as_numpy(each.name).tolist() for each in response.outputs
        }
    return {
        each.name: np.array(getattr(each.contents, f"{_CONTENTS[each.datatype]}_contents"), object)
        .reshape(each.shape)
        .tolist()
        for each in response.outputs
    }
