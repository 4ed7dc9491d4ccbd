"""Reading the requests that clients write for model servers, and writing the replies that they expect.

A payload is one row's bytes or text. A codec is the object that reads and writes one format of payload.
``base.py`` says what a codec must do, ``formats/`` has the built-in ones, and ``detection.py`` picks one for a
payload. ``wire/`` has the encodings that formats share, and ``templates/`` decodes many similar rows at once.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.errors import ConfigError, InputError
from ..core.tensors import Limits, SparseTensor, Specs, Tensor
from .base import Codec, DecodeOptions
from .detection import read, reply_target
from .formats import FORMATS, codec_for
from .reading import Budget, label
from .wire.explain import UnknownFormatError
from .writing import as_array

__all__ = ["FORMATS", "UnknownFormatError", "codec_for", "decode", "encode", "read", "reply_target"]


def decode(
    payload: bytes | str,
    format: str | Codec = "auto",
    *,
    inputs: Specs | None = None,
    limits: Limits | None = None,
) -> list[dict[str, np.ndarray]]:
    """Reads a payload as one ``{name: ndarray}`` per instance, or raises ``DecodeError``.

    Unnamed tensors are ``"0"``, ``"1"``, ...; sparse ones are made dense; images are upright RGB ``uint8``.

    Args:
        payload: A request, as bytes or text.
        format: Its format's name, or ``"auto"`` to recognise it.
        inputs: The model's inputs. They say what the payload does not, such as the dtype of ``raw`` values.
        limits: A ``zs.Limits``.
    """
    options = DecodeOptions(limits or Limits(), inputs)
    _, request = read(payload, codec_for(format), options)
    budget = Budget(options.limits)  # The full size of a sparse tensor has not been checked yet.
    for tensors in request.instances:
        for name, tensor in tensors.items():
            budget.spend(tensor.shape, label(name))
    return [{name: _dense(tensor) for name, tensor in each.items()} for each in request.instances]


def encode(tensors: Mapping[str, Any], format: str | Codec) -> bytes | str:
    """Writes a request. It is a string for the JSON, base64 and text formats, and bytes for the others.

    Args:
        tensors: ``{name: ndarray}``. No batch axis is added, so include one for Seldon and KServe.
        format: A format's name, such as ``"zoo-json"``, ``"seldon"`` or ``"ndlist"``.
    """
    codec = codec_for(format)
    if codec is None:
        raise ConfigError(f"encode needs a format other than 'auto': one of {', '.join(FORMATS[1:])}")
    if not isinstance(tensors, Mapping) or not tensors or not all(isinstance(name, str) for name in tensors):
        raise InputError("encode takes a dict of at least one tensor by name, such as {'0': array}")
    return codec.encode({name: as_array(tensor) for name, tensor in tensors.items()})


def _dense(tensor: Tensor) -> np.ndarray:
    return tensor.to_dense() if isinstance(tensor, SparseTensor) else tensor
