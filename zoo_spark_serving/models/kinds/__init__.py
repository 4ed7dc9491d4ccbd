"""The kinds of model. Each recognises its own objects and files, and turns them into a recipe.

A new kind is a file here and an entry in ``KINDS``: see docs/development.md.
"""

from ..opening import ModelKind
from ..saved import SavedFolderKind
from .djl import DjlKind
from .endpoint import EndpointKind
from .function import CallableKind, FunctionKind
from .huggingface import HuggingFaceKind
from .keras import KerasKind
from .mlflow import MlflowKind
from .onnx import OnnxKind
from .openvino import OpenVinoKind
from .tabular import TabularKind
from .tensorflow import TensorFlowKind
from .torch import TorchKind

KINDS: tuple[ModelKind, ...] = (
    FunctionKind(),
    EndpointKind(),
    SavedFolderKind(),
    DjlKind(),
    MlflowKind(),
    HuggingFaceKind(),
    KerasKind(),
    TensorFlowKind(),
    TabularKind(),
    OnnxKind(),
    OpenVinoKind(),
    TorchKind(),
    CallableKind(),
)
"""The first kind that knows a model gets it. ``TorchKind`` takes any file left, and ``CallableKind`` any callable.

No other kind wants a ``def`` or a ``lambda``, so ``FunctionKind`` is asked first. A kind's docstring is its entry in
the reference.
"""
