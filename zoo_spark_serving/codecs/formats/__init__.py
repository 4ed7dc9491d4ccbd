"""The list of built-in formats, and finding one by name. A new format is a file here and an entry in ``BUILT_IN``."""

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
