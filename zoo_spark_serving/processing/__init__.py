"""Whole-batch steps for ``preprocess=`` and ``postprocess=``. They are saved with a model, as JSON."""

from .images import CenterCrop, Normalize, PadToSquare, Resize
from .per_image import PerImage
from .scores import Argmax, Select, Sigmoid, Softmax, TopK
from .steps import chain
from .text import Tokenize

__all__ = [
    "Argmax", "CenterCrop", "Normalize", "PadToSquare", "PerImage", "Resize", "Select", "Sigmoid", "Softmax",
    "Tokenize", "TopK", "chain",
]  # fmt: skip
