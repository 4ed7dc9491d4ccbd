"""Reading pickles that name a class or function where it no longer is. Add a line here when you move one."""

from __future__ import annotations

import pickle
from typing import Any

_MOVED = {
    "codecs.arrow": "codecs.formats.arrow",
    "codecs.image": "codecs.formats.plain",
    "codecs.plain_json": "codecs.formats.plain",
    "codecs.raw": "codecs.formats.plain",
    "codecs.text": "codecs.formats.plain",
    "codecs.formats.image": "codecs.formats.plain",
    "codecs.formats.plain_json": "codecs.formats.plain",
    "codecs.formats.raw": "codecs.formats.plain",
    "codecs.formats.text": "codecs.formats.plain",
    "codecs.ndlist": "codecs.formats.tensor_lists",
    "codecs.npy": "codecs.formats.tensor_lists",
    "codecs.safetensors": "codecs.formats.tensor_lists",
    "codecs.formats.ndlist": "codecs.formats.tensor_lists",
    "codecs.formats.npy": "codecs.formats.tensor_lists",
    "codecs.formats.safetensors": "codecs.formats.tensor_lists",
    "codecs.formats.tensor_list": "codecs.formats.tensor_lists",
    "codecs.kserve": "codecs.formats.kserve",
    "codecs.formats.kserve.json": "codecs.formats.kserve",
    "codecs.formats.kserve.protobuf": "codecs.formats.kserve",
    "codecs.seldon": "codecs.formats.seldon",
    "codecs.formats.seldon.json": "codecs.formats.seldon",
    "codecs.formats.seldon.protobuf": "codecs.formats.seldon",
    "codecs.tf_serving": "codecs.formats.tf_serving",
    "codecs.zoo_json": "codecs.formats.tf_serving",
    "codecs.formats.zoo.json": "codecs.formats.tf_serving",
    "codecs.zoo_arrow": "codecs.formats.zoo_arrow",
    "codecs.formats.zoo.arrow": "codecs.formats.zoo_arrow",
    "codecs.zoo_result": "codecs.formats.zoo_result",
    "codecs.formats.zoo.result": "codecs.formats.zoo_result",
    "columns.frames": "core.columns.frames",
    "columns.table": "core.columns.table",
    "errors": "core.errors",
    "tensors": "core.tensors",
    "models.factory": "models.kinds.function",
    "models.kinds.factory": "models.kinds.function",
    "models.function": "models.kinds.function",
    "models.huggingface_images": "models.kinds.huggingface.images",
    "models.huggingface_modules": "models.kinds.huggingface.modules",
    "models.kinds.huggingface.encoders": "models.kinds.huggingface.library",
    "models.kinds.huggingface.pipelines": "models.kinds.huggingface.library",
    "models.kinds.huggingface.tasks.generation": "models.kinds.huggingface.generation",
    "processing.per_image": "processing.images",
    "models.mlflow_model": "models.kinds.mlflow",
    "models.onnx_model": "models.kinds.onnx",
    "models.own_code.reducers": "models.pickling.own_code",
    "models.pickling.reducers": "models.pickling.own_code",
    "composition.deferred": "composition.member",
    "composition.per_key": "composition.routers",
    "composition.split": "composition.routers",
    "secret": "core.secret",
    "models.torch_files": "models.kinds.torch.files",
    "models.torch_module": "models.kinds.torch.module",
}
_RENAMED = {
    ("models.pickling", "_untyped_storage"): (
        "zoo_spark_serving.models.pickling.own_code",
        "untyped_storage",
    ),
    ("models.pickling", "_typed_storage"): ("zoo_spark_serving.models.pickling.own_code", "typed_storage"),
    ("models.base", "Versioned"): ("zoo_spark_serving.models.base", "Answer"),
    ("models.kinds.huggingface.copies", "_SortedSet"): ("builtins", "set"),
}
_NO_LONGER_READ = {
    ("zoo_spark_serving.columns.frames", name) for name in ("AsObjects", "AsCategory", "AsLevels", "AsPlain")
}
"""An old pickle of a table model may hold these classes. Their information is read from the model instead."""
_OLD_PLANNER = ("zoo_spark_serving.runtime.planner", "zoo_spark_serving.runtime.planning.planner")
_IN_AN_OLD_PLANNER = tuple(f"zoo_spark_serving.{part}." for part in ("runtime", "engines", "spark"))
_TODAY = {f"zoo_spark_serving.{old}": f"zoo_spark_serving.{new}" for old, new in _MOVED.items()}


class _Attributes:
    """Stands for any class or function inside an old Scorer, and only keeps the state that it is given."""

    def __init__(self, *arguments: Any) -> None:
        pass


class Unpickler(pickle.Unpickler):
    """Unpickles classes and functions that have been moved, renamed or removed.

    An old pickle of a Scorer holds its planner, whose objects come back as ``_Attributes``. ``planning/stored.py``
    reads their state.
    """

    _has_old_scorer = False

    def find_class(self, module: str, name: str) -> Any:
        self._has_old_scorer |= module in _OLD_PLANNER
        is_old_planners = self._has_old_scorer and module.startswith(_IN_AN_OLD_PLANNER)
        if is_old_planners or (module, name) in _NO_LONGER_READ:
            return _Attributes
        renamed = _RENAMED.get((module.removeprefix("zoo_spark_serving."), name))
        return super().find_class(*renamed or (_TODAY.get(module, module), name))
