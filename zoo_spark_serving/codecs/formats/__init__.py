"""The wire formats of requests, which may be mixed in one column.

Formats:
    - ``json`` is nested lists, or an object of them.
    - ``zoo-json`` is ``{"instances": [{name: value}]}``, with images and sparse tensors.
    - ``zoo-arrow`` is base64 Arrow from Zoo's clients. It carries float32, and a string is split at ``|`` unless
      the input is declared as one string.
    - ``zoo-result`` is Zoo's answer, as Arrow, text or ``topN``.
    - ``seldon`` and ``seldon-protobuf`` have ``data``, ``binData``, ``strData`` or ``jsonData``.
    - ``tf-serving`` has ``instances`` or ``inputs``, as KServe V1 does too.
    - ``mlflow`` has ``dataframe_split`` or ``dataframe_records``.
    - ``kserve-v2`` is JSON, or Triton's binary extension. ``kserve-protobuf`` is a ``ModelInferRequest``.
    - ``ndlist``, ``npy``, ``npz`` and ``safetensors`` are as DJL and those libraries write them.
    - ``arrow`` is an IPC stream or file, or a tensor message.
    - ``raw`` is packed little-endian values, for a model of one numeric input.
    - ``image`` is a JPEG, PNG, WebP, AVIF, TIFF, GIF or BMP file. ``image:256`` decodes a large JPEG at a fraction
      of its size, as far as both sides keep 256 pixels.
    - ``text`` is one string.

    Binary formats other than ``raw`` may also come as base64. A request with several instances needs ``many=True``.
    A sparse tensor is ``{"shape": [4, 5], "data": [...], "indices": [[0, 1], ...]}`` in JSON.

Recognising a format:
    ``format="auto"`` tells the formats apart row by row, and naming one refuses the others. A model that takes one
    text gets a string column as it is, unless the job has ``format``, ``reply`` or ``many``, or is a stream without
    ``fields``. An image file becomes pixels, unless the input is declared as ``"bytes"``. Name ``raw`` in a stream
    or a UDF, and ``seldon-protobuf`` for a message without ``data``, ``meta`` or ``status``.

Values:
    JSON may hold ``NaN`` and ``Infinity``. Nulls, strings among numbers, ragged lists and repeated keys are errors,
    but a table model takes nulls and mixed columns. A request's own ``params``, and a ``signature_name`` other than
    ``serving_default``, are errors too, so give those to ``zs.Model``. Triton's ``classification`` is honoured.

Images:
    An image is turned upright by its EXIF tag, and becomes RGB. Of 16 bits, the high 8 are kept.
    Alpha is dropped, and colour profiles are ignored.
    An animation or a TIFF of several pages gives its first frame. A truncated file is an error, and so is a TIFF of
    floats or signed numbers. AVIF needs Pillow 11.3.

Replies:
    ``reply="auto"`` answers each row, or reports its error, in its request's own protocol. A format's name answers
    every row in that format. An answer that the format cannot hold fails its row. Zoo and TF Serving share an
    envelope but answer differently, so set ``reply="zoo-json"`` for Zoo's HTTP clients. Zoo's results have these
    forms:

    - ``zoo-result`` is base64 Arrow in float32, or the text form where that would change a value.
    - ``zoo-result:client`` is only what Zoo's ``OutputQueue`` can read. In a stream, ``zoo-result`` means this.
    - ``zoo-result:text`` is ``{"data":[0.5,0.25],"shape":[2]}`` for each output.
    - ``zoo-result:topN(2)`` is ``[[2,0.5][0,0.25]]``.

A format of your own:
    ``format`` and ``reply`` also take an object with ``name``, ``decode``, ``encode`` and ``reply``, as ``Codec``
    in ``zoo_spark_serving.codecs.base`` describes. Whatever its ``decode`` raises costs one row.
"""

from __future__ import annotations

from types import MappingProxyType

from ...core.errors import ConfigError, did_you_mean
from ..base import Codec
from .arrow import ArrowCodec
from .base import Format
from .kserve import KServeCodec, KServeProtobufCodec
from .mlflow import MlflowCodec
from .plain import ImageCodec, PlainJsonCodec, RawCodec, ScaledImageCodec, TextCodec
from .seldon import SeldonCodec, SeldonProtobufCodec
from .tensor_lists import NDListCodec, NpyCodec, NpzCodec, SafetensorsCodec
from .tf_serving import TfServingCodec, ZooJsonCodec
from .zoo_arrow import ZooArrowCodec
from .zoo_result import ZooResultCodec

BUILT_IN: tuple[Format, ...] = (
    ImageCodec(), ZooJsonCodec(), ZooArrowCodec(), ZooResultCodec(), SeldonCodec(), KServeCodec(),
    TfServingCodec(), MlflowCodec(), ArrowCodec(), NDListCodec(), NpyCodec(), NpzCodec(), SafetensorsCodec(),
    KServeProtobufCodec(), SeldonProtobufCodec(), PlainJsonCodec(), RawCodec(), TextCodec(),
)  # fmt: skip
"""The first format that recognises a payload gets it. So ``zoo-arrow``, a special case of ``arrow``, is before it."""

CODECS = MappingProxyType({codec.name: codec for codec in BUILT_IN})
FORMATS = ("auto", *CODECS)


def codec_for(format: str | Codec) -> Codec | None:
    """Returns the codec of that name, or None for ``"auto"``."""
    if not isinstance(format, str):
        if isinstance(format, Codec) and not isinstance(format, type):
            return format
        raise ConfigError(
            f"a format is a name, or an object with name, decode, encode and reply; got {format!r}"
        )
    if format.startswith("zoo-result:"):
        return ZooResultCodec(format.partition(":")[2])
    if format.startswith("image:"):
        return ScaledImageCodec(format.partition(":")[2])
    if format in FORMATS:
        return CODECS.get(format)
    advice = f"{did_you_mean(format, FORMATS, '')} The formats are {', '.join(FORMATS)}"
    raise ConfigError(f"unknown format {format!r}; {advice.lstrip()}")
