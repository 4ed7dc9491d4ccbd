"""The kinds of model. A new one is a file here and an entry in ``KINDS``: see docs/development.md."""

from ..opening import ModelKind
from ..saved.folder import SavedFolderKind
from .djl import DjlKind
from .function import FunctionKind
from .huggingface import HuggingFaceKind
from .mlflow import MlflowKind
from .onnx import OnnxKind
from .openvino import OpenVinoKind
from .tabular import TabularKind
from .torch import TorchKind

KINDS: tuple[ModelKind, ...] = (
    SavedFolderKind(),
    DjlKind(),
    MlflowKind(),
    HuggingFaceKind(),
    TabularKind(),
    OnnxKind(),
    OpenVinoKind(),
    TorchKind(),
    FunctionKind(),
)
"""The first that knows a model gets it. ``TorchKind`` takes any file left, and ``FunctionKind`` any callable."""
