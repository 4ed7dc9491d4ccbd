"""The built-in formats. A new one is a file here and an entry in ``BUILT_IN``: see docs/development.md."""

from __future__ import annotations

from types import MappingProxyType

from ...core.errors import ConfigError, did_you_mean
from ..base import Codec
from .arrow import ArrowCodec
from .base import Format
from .image import ImageCodec, ScaledImageCodec
from .kserve.json import KServeCodec
from .kserve.protobuf import KServeProtobufCodec
from .mlflow import MlflowCodec
from .ndlist import NDListCodec
from .npy import NpyCodec, NpzCodec
from .plain_json import PlainJsonCodec
from .raw import RawCodec
from .safetensors import SafetensorsCodec
from .seldon.json import SeldonCodec
from .seldon.protobuf import SeldonProtobufCodec
from .text import TextCodec
from .tf_serving import TfServingCodec
from .zoo.arrow import ZooArrowCodec
from .zoo.json import ZooJsonCodec
from .zoo.result import ZooResultCodec

BUILT_IN: tuple[Format, ...] = (
    ImageCodec(), ZooJsonCodec(), ZooArrowCodec(), ZooResultCodec(), SeldonCodec(), KServeCodec(),
    TfServingCodec(), MlflowCodec(), ArrowCodec(), NDListCodec(), NpyCodec(), NpzCodec(), SafetensorsCodec(),
    KServeProtobufCodec(), SeldonProtobufCodec(), PlainJsonCodec(), RawCodec(), TextCodec(),
)  # fmt: skip
"""The first that recognises a payload gets it, so a format stands before those that it is a special case of."""

CODECS = MappingProxyType({codec.name: codec for codec in BUILT_IN})
FORMATS = ("auto", *CODECS)


def codec_for(format: str | Codec) -> Codec | None:
    """The codec of that name, or None for ``"auto"``."""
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
