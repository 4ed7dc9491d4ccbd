"""Running a module on another device than the one that it was written for."""

from __future__ import annotations

import contextlib
import copy
import io
import pickle
import re
import zipfile
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

T = TypeVar("T")

_CUDA_IN_JSON = re.compile(rb'\{"type": "cuda", "index": (?:\d+|null)\}')
_CPU_IN_JSON = b'{"type": "cpu", "index": null}'
_WRONG_DEVICE = (
    "not compiled with CUDA", "no NVIDIA driver", "No CUDA GPUs", "NVIDIA driver on your system",
    "on the same device", "should be the same",
)  # fmt: skip


def moved(module: torch.nn.Module, device: torch.device) -> torch.nn.Module:
    """In place. ``Module.to`` leaves behind the tensors that are neither parameters nor buffers."""

    def is_elsewhere(leaf: Any) -> bool:
        return isinstance(leaf, torch.Tensor) and leaf.device != device

    for part in module.to(device).modules():
        for name, value in vars(part).items():
            if name not in ("_parameters", "_buffers") and any(map(is_elsewhere, _pytree.tree_leaves(value))):
                vars(part)[name] = _pytree.tree_map(lambda x: x.to(device) if is_elsewhere(x) else x, value)
    return module


class Redirecting:
    """For a ``forward`` that names ``cuda``. That slows every operator, so only a failed first call starts it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._is_needed: bool | None = None

    def run(self, inputs: dict[str, Any], call: Callable[[dict[str, Any]], T]) -> T:
        if self._is_needed is not True:
            try:
                # Until a call has come through, one that fails halfway must not have changed the inputs.
                result = call(inputs if self._is_needed is False else copy.deepcopy(inputs))
                self._is_needed = False
                return result
            except (RuntimeError, AssertionError) as error:
                if self._is_needed is False or not any(words in str(error) for words in _WRONG_DEVICE):
                    raise
        with _CudaMeans(self._device):
            result = call(inputs)
        self._is_needed = True
        return result


class _CudaMeans(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.cuda:
            return args[0].to(self._device)
        if function is torch.Tensor.to:
            args = (args[0], *map(self._ours, args[1:]))
        if "device" in kwargs:
            kwargs["device"] = self._ours(kwargs["device"])
        return function(*args, **kwargs)

    def _ours(self, value: Any) -> Any:
        names_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
        return self._device if names_cuda else value


def archive_for_cpu(archive: Any) -> io.BytesIO:
    """A ``torch.export`` archive with no GPU in it. torch has no ``map_location`` for these."""
    with zipfile.ZipFile(original := io.BytesIO(archive)) as source:
        texts = {name: source.read(name) for name in source.namelist() if name.endswith(".json")}
        if not any(map(_CUDA_IN_JSON.search, texts.values())):
            original.seek(0)
            return original
        with zipfile.ZipFile(rewritten := io.BytesIO(), "w") as target:
            for name in source.namelist():
                content = _CUDA_IN_JSON.sub(_CPU_IN_JSON, texts[name]) if name in texts else source.read(name)
                target.writestr(name, _saved_for_cpu(content))
    rewritten.seek(0)
    return rewritten


def _saved_for_cpu(content: bytes) -> bytes:
    """Example inputs, and in older archives the weights, are files of ``torch.save``."""
    with contextlib.suppress(pickle.UnpicklingError, RuntimeError):  # Any other member stays as it is.
        if content.startswith(b"PK\x03\x04"):
            torch.save(torch.load(io.BytesIO(content), "cpu", weights_only=True), saved := io.BytesIO())
            return saved.getvalue()
    return content
