"""The arguments of DJL's image classification translator, as processing steps."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ....core.errors import ConfigError
from ....processing import CenterCrop, Normalize, PadToSquare, Resize, Softmax, TopK, chain
from ...base import Step
from ...files import inside

_IMAGENET = [0.485, 0.456, 0.406, 0.229, 0.224, 0.225]
_RANGES = {"": (1, 0), "0,1": (255, 0), "-1,1": (128, 1)}
"""What each divides by, and then takes away."""


class _Arguments:
    def __init__(self, values: dict[str, str]) -> None:
        self._values = values

    def read(self, key: str, default: str, parse: Callable[[str], Any], expected: str) -> Any:
        value = self._values.get(key, default)
        try:
            return parse(value.lower().replace(" ", ""))
        except (ValueError, LookupError, OverflowError):
            raise ConfigError(f"serving.properties: {key} must be {expected}, got {value!r}") from None

    def switch(self, key: str, default: str = "false") -> bool:
        return self.read(key, default, {"true": True, "false": False}.__getitem__, "true or false")

    def step(self, key: str, if_true: str, build: Callable[..., Any], expected: str) -> list[Any]:
        """None for false; otherwise one, built from the comma-separated parts."""

        def parse(value: str) -> list[Any]:
            try:
                return (
                    [] if value == "false" else [build(*(if_true if value == "true" else value).split(","))]
                )
            except TypeError as error:  # too many parts
                raise ValueError(value) from error

        return self.read(key, "false", parse, f"true, false or {expected}")


def classification_steps(folder: Path, values: dict[str, str]) -> tuple[Any, Any]:
    arguments = _Arguments(values)
    width, height = (arguments.read(key, "224", _size, "a positive number") for key in ("width", "height"))
    steps = [
        *arguments.step("pad", "0", lambda fill: PadToSquare(int(float(fill))), "a fill value"),
        *arguments.step("resize", f"{width},{height}", _resize, "width[,height[,interpolation]]"),
        *arguments.step(
            "resizeShort", str(max(width, height)), _resize_short, "short[,long[,interpolation]]"
        ),
        *[CenterCrop((height, width), pad=False)] * arguments.switch("centerCrop"),
        *[CenterCrop((height, width))] * arguments.switch("centerFit"),
        _scaling(arguments),
    ]
    top = TopK(arguments.read("topK", "5", _size, "a positive number"), _labels(folder, values))
    return chain(steps), chain([*[Softmax()] * arguments.switch("applySoftmax"), top])


def _size(text: str) -> int:
    if (size := int(float(text))) < 1:
        raise ValueError(text)
    return size


def _resize(width: str, height: str = "", interpolation: str = "bilinear") -> Step:
    return Resize((_size(height or width), _size(width)), interpolation, antialias=False)


def _resize_short(short: str, long: str = "-1", interpolation: str = "bilinear") -> Step:
    limit = _size(long) if float(long) > 0 else None
    # With only the longer side given, a shorter side of that length is always capped by it.
    return Resize(_size(long if float(short) < 0 else short), interpolation, antialias=False, max_size=limit)


def _statistics(*numbers: str) -> np.ndarray:
    return np.array(numbers, float).reshape(2, 3)


def _scaling(arguments: _Arguments) -> Step:
    """toTensor, normalize and range are each linear, so they fold into one step."""
    color = arguments.read(
        "flag", "COLOR", {"color": "RGB", "grayscale": "GRAY"}.__getitem__, "COLOR or GRAYSCALE"
    )
    divisor, shift = arguments.read("range", "", _RANGES.__getitem__, "0,1 or -1,1")
    given = arguments.step("normalize", ",".join(map(str, _IMAGENET)), _statistics, "six numbers")
    mean, std = given[0] if given else (np.zeros(1), np.ones(1))
    if given and color == "GRAY":
        raise ConfigError("serving.properties: normalize is for three channels, but flag is GRAYSCALE")
    scale, layout = (1 / 255, "CHW") if arguments.switch("toTensor", "true") else (1, "HWC")
    return Normalize(mean + shift * divisor * std, std * divisor, scale, color, layout)


def _labels(folder: Path, values: dict[str, str]) -> list[str]:
    if "synsetFileName" not in values and "synsetUrl" in values:
        # The folder's author does not get to choose what the driver connects to.
        if not (folder / "synset.txt").is_file():
            raise ConfigError(f"its labels are at {values['synsetUrl']}; download them into it as synset.txt")
    elif "synsetFileName" not in values and "synset" in values:
        return values["synset"].split(",")
    name = values.get("synsetFileName", "synset.txt")
    if not (path := inside(folder, name)).is_file():
        raise ConfigError(f"its labels, {name}, are missing")
    return re.split(r"\r\n|\n|\r", read_text(path).rstrip("\r\n"))


def read_text(path: Path) -> str:
    """As Windows editors save it, too."""
    content = path.read_bytes()
    try:
        return content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("latin-1")  # Java's default for properties
