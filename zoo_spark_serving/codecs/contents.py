"""The last step of reading a request: deciding whether its strings and bytes are text, bytes or images.

Most formats do not say which is meant, so this goes by the model's inputs and by the content.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ..core.errors import DecodeError
from ..core.tensors import BYTES, STRING, Tensors, TensorSpec
from .base import Cells, DecodeOptions, Layout, Request
from .reading import Budget, label, objects, specs_for, utf8
from .wire import b64
from .wire.pixels import decode_image, image_kind

_SHORTEST_IMAGE_TEXT = 32  # A string of fewer characters is never taken for an image in base64.


def is_image(item: Any) -> bool:
    """Whether these bytes are an image file, or this string is the base64 of one."""
    if isinstance(item, str):
        return len(item) >= _SHORTEST_IMAGE_TEXT and image_kind(b64.head(item)) is not None
    return isinstance(item, bytes) and image_kind(item) is not None


def resolve_contents(
    request: Request, options: DecodeOptions, budget: Budget, strings_are_text: bool = False
) -> Request:
    """Turns the request's strings and bytes into what the model takes.

    An input that is declared as string or bytes gets that type. For any other input, image files become pixels.
    With ``strings_are_text``, a string is taken for an image only by an input that is declared numeric.
    """
    if options.cells is Cells.AS_THEY_ARE:
        return request
    batched = request.layout is Layout.BATCHED
    for tensors in request.instances:
        unresolved = [name for name, tensor in tensors.items() if tensor.dtype == object]
        specs = specs_for(tensors, options) if unresolved else {}
        for name in unresolved:
            array: Any = tensors[name]
            spec = specs.get(name)
            if spec is not None and spec.dtype in (STRING, BYTES):
                tensors[name] = _as_declared(array, spec, label(name), strings_are_text)
            elif _holds_images(array, spec, strings_are_text):
                tensors[name] = _images(array, label(name), budget, batched)
    if batched and any(isinstance(tensor, list) for tensor in request.instances[0].values()):
        return replace(request, instances=_split(request.instances[0]), layout=Layout.INSTANCES)
    return request


def bare_request(
    request: Request, options: DecodeOptions, budget: Budget, strings_are_text: bool = False
) -> Request:
    """Finishes a request that is only tensors, with nothing around them that says where the instances are.

    ``request.context`` is set to whether the tensors have a batch axis, so that the reply gets one too.
    """
    if not (tensors := request.instances[0]):
        raise DecodeError("payload holds no tensors")
    resolve_contents(request, options, budget, strings_are_text)
    specs = specs_for(tensors, options)
    request.context = bool(specs) and all(tensors[name].ndim == len(s.shape) + 1 for name, s in specs.items())
    return request


def _as_declared(array: np.ndarray, spec: TensorSpec, what: str, strings_are_text: bool) -> np.ndarray:
    def convert(item: str | bytes) -> str | bytes:
        if spec.dtype == STRING:
            if isinstance(item, bytes) and (kind := image_kind(item)):
                raise DecodeError(f"{what} is a {kind} image, but the model takes text")
            return item if isinstance(item, str) else utf8(item, what)
        if isinstance(item, bytes):
            return item
        return b64.decode(item, what) if not strings_are_text and is_image(item) else item.encode()

    return objects([convert(item) for item in array.flat], array.shape)


def _holds_images(array: np.ndarray, spec: TensorSpec | None, strings_are_text: bool) -> bool:
    if not array.size or (strings_are_text and spec is None and isinstance(array.flat[0], str)):
        return False
    return is_image(array.flat[0])


def _images(array: np.ndarray, what: str, budget: Budget, batched: bool) -> Any:
    """Decodes the files into one array. A batch of images of different sizes gives a list of arrays instead."""
    files = (b64.decode(item, what) if isinstance(item, str) else item for item in array.flat)
    images = [decode_image(file, what, budget) for file in files]
    # Triton's clients give each file an axis of its own: [batch, 1].
    shape = array.shape[:1] if batched and array.shape[1:] == (1,) else array.shape
    if len({image.shape for image in images}) == 1:
        pixels = images[0] if len(images) == 1 else np.stack(images)
        return pixels.reshape(*shape, *images[0].shape)
    if batched and len(shape) == 1:
        return images
    raise DecodeError(f"{what} holds images of different sizes; send each as an instance of its own")


def _split(columns: dict[str, Any]) -> list[Tensors]:
    """Cuts a batch into single instances, because its images cannot be stacked."""
    count = next(len(column) for column in columns.values() if isinstance(column, list))
    for name, column in columns.items():
        has_entries = isinstance(column, list | np.ndarray) and getattr(column, "ndim", 1) > 0
        if not has_entries or len(column) != count:
            raise DecodeError(f"{label(name)} needs one dense entry for each of the {count} images")
    return [
        {name: each[row] if isinstance(each, list) else each[row, ...] for name, each in columns.items()}
        for row in range(count)
    ]
