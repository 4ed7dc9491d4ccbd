"""The built-in steps for a Scorer's ``preprocess`` and ``postprocess``.

A step is a function over a whole batch. A saved model keeps the built-in ones as JSON, apart from ``PerImage``.
Images reach the first step as RGB ``uint8[height, width, 3]``, and ``Normalize`` comes last. Classes lie along the
last axis.

Your own steps:
    ``preprocess`` gets an array, or a dict of them for several inputs. It returns an array, a tuple or dict of
    arrays, or a list with an entry for each instance where shapes differ. It may declare what a row holds in an
    ``inputs`` attribute. ``postprocess`` gets the model's output, and may also return an Arrow array.

    When a step raises, the batch is split until the bad row is found. So a step may get a row more than once, and
    must treat each row on its own. On a GPU, ``preprocess`` is called from several threads.
"""

from .images import CenterCrop, Normalize, PadToSquare, PerImage, Resize, TorchResize
from .scores import Argmax, Select, Sigmoid, Softmax, TopK
from .steps import chain
from .text import Tokenize

__all__ = [
    "Argmax", "CenterCrop", "Normalize", "PadToSquare", "PerImage", "Resize", "Select", "Sigmoid", "Softmax",
    "Tokenize", "TopK", "TorchResize", "chain",
]  # fmt: skip
