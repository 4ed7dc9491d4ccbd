"""The built-in steps for a Scorer's ``preprocess=`` and ``postprocess=``. docs/processing.md describes them.

A step is a function over a whole batch. The built-in ones are frozen dataclasses, so that a saved model can store
them as JSON. Only ``TorchResize`` needs torch, and none needs transformers.
"""

from .images import CenterCrop, Normalize, PadToSquare, PerImage, Resize, TorchResize
from .scores import Argmax, Select, Sigmoid, Softmax, TopK
from .steps import chain
from .text import Tokenize

__all__ = [
    "Argmax", "CenterCrop", "Normalize", "PadToSquare", "PerImage", "Resize", "Select", "Sigmoid", "Softmax",
    "Tokenize", "TopK", "TorchResize", "chain",
]  # fmt: skip
