"""The recipe for a ``torch.nn.Module``, and ``torch_predict``, which runs any loaded torch model on NumPy batches."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

from ....checks.probes import resized
from ....core.tensors import SparseTensor, Specs, Tensor, Tensors, TensorSpec
from ....core.tracebacks import warn
from ....processing.fused import Pixels
from ...base import ModelInfo, Placement, Predict, Recipe
from ...calling import ListReader, caller, map_leaves, parameters_of, takes_any_keyword, tidied
from ...loaded import LoadedModel
from ...options import Model, check_call, with_params
from ...pickling import refusal, with_own_code

_WRONG_DEVICE = (
    "not compiled with CUDA", "no NVIDIA driver", "No CUDA GPUs", "NVIDIA driver on your system",
    "on the same device", "should be the same",
)  # fmt: skip
"""Phrases in torch's errors when code names a GPU that it does not run on. No class marks those errors."""


class TorchModule:
    """Holds a copy of the user's module, in eval mode on the CPU, with its code. The user's own is left as it is."""

    _original: Callable[[], torch.nn.Module | None] | None = None
    """A weak reference to the user's module. It is not pickled, so only the driver has it."""

    def __init__(self, module: torch.nn.Module) -> None:
        if hasattr(module, "_orig_mod"):
            module = module.get_submodule("_orig_mod")
            warn(
                "the module runs without torch.compile, whose wrapper cannot be sent to a worker. With "
                "tolerance=, a GPU compiles it again if that is faster; on a CPU, try engine='auto'"
            )
        self.module, self._original = _snapshot(module), weakref.ref(module)

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module}

    def plain_route(self, copied: bool) -> Recipe | None:
        """Returns a recipe that calls the user's own module, or with ``copied`` a new copy of it.

        It returns None if the module is gone, in training mode or on a GPU. A call could change a module in training
        mode, and would need the GPU for one that is on a GPU.
        """
        module = self._original and self._original()
        if module is None or any(part.training for part in module.modules()):
            return None
        if any(each.device.type != "cpu" for each in _weights(module)):
            return None
        recipe = copy.copy(self) if copied else object.__new__(_OwnModule)
        recipe.module = _snapshot(module) if copied else module
        if isinstance(self.module, MethodCall):
            recipe.module = MethodCall(recipe.module, self.module.method, self.module.params)
        return recipe

    def describe(self) -> ModelInfo:
        names, required = parameters_of(self.module.forward)
        dtype = float_dtype_of(self.module)
        name = None if dtype is None else numpy_name(dtype)
        return ModelInfo(
            input_names=names,
            required_inputs=required,
            takes_other_inputs=takes_any_keyword(self.module.forward),
            float_dtype=name,
            is_half_precision=is_half_precision(self.module),
            likely_inputs=_first_layer_inputs(self.module, names[0], name) if required == 1 else None,
        )

    def with_options(self, options: Model) -> TorchModule:
        recipe = copy.copy(self)
        recipe.module, recipe._original = method_call(self.module, options), self._original
        return recipe

    def load(self, placement: Placement) -> Predict:
        module = self.module if placement.device == "cpu" else copy.deepcopy(self.module)
        return torch_predict(module, placement, self.describe())


class _OwnModule(TorchModule):
    """Calls the user's own module. It avoids inference mode, since tensors cached in that mode cannot be trained."""

    def load(self, placement: Placement) -> Predict:
        return torch_predict(self.module, placement, self.describe(), torch.no_grad)


class MethodCall(torch.nn.Module):
    """A module whose ``forward`` calls a method of another module, with fixed keyword arguments."""

    def __init__(self, inner: torch.nn.Module, method: str, params: Mapping[str, Any]) -> None:
        super().__init__()
        self.inner, self.method, self.params, self.training = inner, method, dict(params), False

    @property
    def forward(self) -> Callable[..., Any]:
        method = getattr(self.inner, self.method)
        names, required = parameters_of(method)
        # Lightning's steps ask for the batch's number, which means nothing here.
        numbers = {name: 0 for name in names[:required] if name in ("batch_idx", "dataloader_idx")}
        # Calling the module itself, and not its forward, runs its hooks.
        return with_params(method, numbers | self.params, self.inner if self.method == "forward" else None)


def method_call(module: torch.nn.Module, options: Model) -> MethodCall:
    options.refuse_all_but("a torch module", "method", "params")
    if isinstance(module, MethodCall):
        module, options = module.inner, options.over(module.method, module.params)
    call = MethodCall(module, options.method or "forward", options.params or {})
    check_call(module, call.method, call.params)
    return call


def _snapshot(module: torch.nn.Module) -> torch.nn.Module:
    # deepcopy takes what it finds in ``copies``. Weights go straight to the CPU, so a GPU needs no room for them.
    copies: dict[int, Any] = {}
    for parameter in module.parameters():
        if type(parameter) is torch.nn.Parameter:
            copies[id(parameter)] = torch.nn.Parameter(parameter.detach().to("cpu", copy=True), False)
    for part in module.modules():
        for value in vars(part).values():
            # weight_norm and pruning leave computed tensors behind, which deepcopy refuses.
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                copies[id(value)] = value.detach().to("cpu", copy=True)
            elif type(value) is object:  # A sentinel is compared by identity, so it must not be copied.
                copies[id(value)] = value
    try:
        module = moved(copy.deepcopy(module, copies), torch.device("cpu")).eval()
    except Exception as error:  # Copying runs the code of whatever objects the module holds.
        raise refusal(module, "the model", error) from error
    already_copied = {
        each.data_ptr()
        for each in _weights(module)
        if type(each) in (torch.Tensor, torch.nn.Parameter) and each.layout == torch.strided
    }
    return with_own_code(module, already_copied)  # type: ignore[no-any-return]


def _first_layer_inputs(module: torch.nn.Module, name: str, dtype: str | None) -> Specs | None:
    layer = next((part for part in module.modules() if list(part.parameters(recurse=False))), None)
    if isinstance(layer, torch.nn.Linear):
        return {name: TensorSpec(dtype, (layer.in_features,))}
    if isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag):
        return {name: TensorSpec("int64", (None,))}
    if isinstance(layer, torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d):
        return {name: TensorSpec(dtype, (layer.in_channels, *[None] * len(layer.kernel_size)))}
    return None


def _weights(module: Any) -> Iterator[torch.Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def float_dtype_of(module: Any) -> torch.dtype | None:
    return next((tensor.dtype for tensor in _weights(module) if tensor.is_floating_point()), None)


def is_half_precision(module: Any) -> bool:
    return float_dtype_of(module) in (torch.float16, torch.bfloat16)


def numpy_name(dtype: torch.dtype) -> str:
    """Returns NumPy's name for the dtype. NumPy has no bfloat16, so such inputs are float32 until the call."""
    return "float32" if dtype == torch.bfloat16 else str(dtype).removeprefix("torch.")


def torch_predict(
    module: Any, placement: Placement, info: ModelInfo, mode: Any = torch.inference_mode
) -> LoadedModel:
    """Wraps a module that is already in eval mode. The module itself is moved to the device."""
    if placement.threads is not None and placement.threads != torch.get_num_threads():
        torch.set_num_threads(placement.threads)
    device = torch.device(placement.device)
    if device.type != "cpu":
        module = moved(module, device)
    call, to_bfloat16 = caller(module.forward, info), float_dtype_of(module) == torch.bfloat16
    lists, redirect = ListReader(), _RedirectCuda(device)

    def run(batch: Tensors) -> Any:
        with mode():
            tensors = {name: _to_torch(tensor, device, to_bfloat16) for name, tensor in batch.items()}
            return redirect.if_needed(lambda given: call(module, given), tensors)

    def predict(batch: Tensors) -> Any:
        count, output = len(next(iter(batch.values()))), run(batch)
        # A list of tensors is either several outputs or, as with torchvision's detectors, an entry for each row.
        if _is_list_of_tensors(output) and not lists.holds_outputs(
            output, count, lambda n: run(resized(batch, n))
        ):
            return [_pytree.tree_map_only(torch.Tensor, _to_array, entry) for entry in output]
        return map_outputs(_to_array, output)

    return LoadedModel.of(predict, takes_pixels=True)


def _to_torch(tensor: Tensor | Pixels, device: torch.device, to_bfloat16: bool) -> Any:
    if isinstance(tensor, SparseTensor):
        indices, values = torch.from_numpy(tensor.indices), torch.from_numpy(tensor.values)
        result = torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=True)
        result = result.coalesce().to(device)
    elif isinstance(tensor, Pixels):
        result = tensor.to_torch(device)
    elif tensor.dtype == object:
        return tensor.tolist()
    else:
        result = torch.from_numpy(np.ascontiguousarray(tensor)).to(device)
    return result.bfloat16() if to_bfloat16 and result.is_floating_point() else result


def _to_array(tensor: torch.Tensor) -> np.ndarray:
    dense = tensor.detach().to_dense()
    return (dense.float() if dense.dtype == torch.bfloat16 else dense).cpu().numpy()


def map_outputs(convert: Callable[[torch.Tensor], Any], output: Any) -> Any:
    """Converts each tensor in a module's output, and turns the containers around them into dicts and tuples."""
    return map_leaves(
        lambda leaf: convert(leaf) if torch.is_tensor(leaf) else leaf, tidied(output, _as_container)
    )


def _as_container(output: Any) -> Any:
    if _is_list_of_tensors(output):
        return tuple(output)
    return vars(output) if dataclasses.is_dataclass(output) and not isinstance(output, Mapping) else output


def _is_list_of_tensors(output: Any) -> bool:
    return isinstance(output, list) and any(map(torch.is_tensor, _pytree.tree_leaves(output)))


def moved(module: torch.nn.Module, device: torch.device) -> torch.nn.Module:
    """Moves the module in place, with the tensors in its plain attributes, which ``Module.to`` leaves behind."""

    def is_elsewhere(leaf: Any) -> bool:
        return isinstance(leaf, torch.Tensor) and leaf.device != device

    for part in module.to(device).modules():
        for name, value in vars(part).items():
            if name not in ("_parameters", "_buffers") and any(map(is_elsewhere, _pytree.tree_leaves(value))):
                vars(part)[name] = _pytree.tree_map(lambda x: x.to(device) if is_elsewhere(x) else x, value)
    return module


class _RedirectCuda(TorchFunctionMode):
    """While this is active, code such as ``x.cuda()`` or ``device="cuda:0"`` gets the model's real device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._is_needed: bool | None = None  # None until a call has succeeded

    def if_needed(self, call: Callable[[dict[str, Any]], Any], inputs: dict[str, Any]) -> Any:
        """Returns ``call(inputs)``, with redirection only if the first call has failed because of a wrong device.

        Redirection is not always on, since it slows every operator down.
        """
        if self._is_needed is False:
            return call(inputs)
        if self._is_needed is None:
            try:
                result = call(copy.deepcopy(inputs))  # A call that fails halfway may have changed its inputs.
                self._is_needed = False
                return result
            except (RuntimeError, AssertionError) as error:
                if not any(words in str(error) for words in _WRONG_DEVICE):
                    raise
        with self:
            result = call(inputs)
        self._is_needed = True
        return result

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.cuda:
            return args[0].to(self._device)
        if function is torch.Tensor.to:
            args = (args[0], *map(self._redirected, args[1:]))
        if "device" in kwargs:
            kwargs["device"] = self._redirected(kwargs["device"])
        return function(*args, **kwargs)

    def _redirected(self, value: Any) -> Any:
        names_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
        return self._device if names_cuda else value
