"""A ``torch.nn.Module`` as a model, and running any loaded module on NumPy batches."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree

from ....core.tensors import SparseTensor, Specs, Tensor, Tensors, TensorSpec
from ...base import ModelInfo, Placement, Predict, Recipe
from ...binding import caller, parameters_of, takes_any_keyword
from ...options import Model, check_call, with_params
from ...outputs import LengthWatcher, map_leaves, tidied
from ...pickling import refusal, with_own_code
from .devices import Redirecting, moved


class TorchModule:
    """A snapshot of a module, in eval mode on the CPU, with its code and globals. The caller's is left as it is."""

    _original: Callable[[], torch.nn.Module | None] | None = None

    def __init__(self, module: torch.nn.Module) -> None:
        module = getattr(module, "_orig_mod", module)  # torch.compile's wrapper cannot travel
        self.module, self._original = _snapshot(module), weakref.ref(module)

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module}

    def plain_route(self, copied: bool) -> Recipe | None:
        """A module that is in training mode or on a GPU is not called, since that would change it or need the GPU."""
        module = self._original and self._original()
        if module is None or any(part.training for part in module.modules()):
            return None
        if any(each.device.type != "cpu" for each in itertools.chain(module.parameters(), module.buffers())):
            return None
        recipe = copy.copy(self) if copied else object.__new__(_OwnModule)
        recipe.module = _snapshot(module) if copied else module
        if isinstance(self.module, MethodCall):
            recipe.module = MethodCall(recipe.module, self.module.method, self.module.params)
        return recipe

    def describe(self) -> ModelInfo:
        names, required = parameters_of(self.module.forward)
        dtype = float_dtype_of(self.module)
        name = None if dtype is None else "float32" if dtype == torch.bfloat16 else str(dtype).split(".")[1]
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
        recipe.module, recipe._original = calling(self.module, options), self._original
        return recipe

    def load(self, placement: Placement) -> Predict:
        module = self.module if placement.device == "cpu" else copy.deepcopy(self.module)
        return torch_predict(module, placement, self.describe())


class _OwnModule(TorchModule):
    """The user's own module. What it caches in inference mode could not be used in training afterwards."""

    def load(self, placement: Placement) -> Predict:
        return torch_predict(self.module, placement, self.describe(), torch.no_grad)


class MethodCall(torch.nn.Module):
    """A module whose ``forward`` is another module's method, with keyword arguments of its own."""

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


def calling(module: torch.nn.Module, options: Model) -> MethodCall:
    options.refuse_all_but("a torch module", "method", "params")
    if isinstance(module, MethodCall):
        module, options = module.inner, options.over(module.method, module.params)
    call = MethodCall(module, options.method or "forward", options.params or {})
    check_call(module, call.method, call.params)
    return call


def torch_predict(
    module: Any, placement: Placement, info: ModelInfo, mode: Any = torch.inference_mode
) -> Predict:
    """Wrap a module that is already in eval mode. It is moved to the device in place."""
    if placement.threads is not None and placement.threads != torch.get_num_threads():
        torch.set_num_threads(placement.threads)
    device = torch.device(placement.device)
    if device.type != "cpu":
        module = moved(module, device)
    call = caller(module.forward, info)
    to_bfloat16 = float_dtype_of(module) == torch.bfloat16  # NumPy has no such type to declare

    lists, redirecting = LengthWatcher(), Redirecting(device)

    def run(batch: Tensors) -> Any:
        with mode():
            tensors = {name: _to_torch(tensor, device, to_bfloat16) for name, tensor in batch.items()}
            return redirecting.run(tensors, lambda given: call(module, given))

    def predict(batch: Tensors) -> Any:
        count, output = len(next(iter(batch.values()))), run(batch)

        def again(size: int) -> Any:
            return run({name: tensor[np.arange(size) % count] for name, tensor in batch.items()})

        if (
            isinstance(output, list)
            and _as_nest(output) is not output
            and not lists.holds_outputs(output, count, again)
        ):
            return [
                _pytree.tree_map_only(torch.Tensor, _to_array, entry) for entry in output
            ]  # one per instance
        return map_outputs(_to_array, output)

    return predict


def float_dtype_of(module: Any) -> torch.dtype | None:
    tensors = itertools.chain(module.parameters(), module.buffers())
    return next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), None)


def is_half_precision(module: Any) -> bool:
    return float_dtype_of(module) in (torch.float16, torch.bfloat16)


def _to_array(tensor: torch.Tensor) -> np.ndarray:
    dense = tensor.detach().to_dense()
    return (dense.float() if dense.dtype == torch.bfloat16 else dense).cpu().numpy()


def map_outputs(convert: Callable[[torch.Tensor], Any], output: Any) -> Any:
    """The same nesting in plain dicts and tuples, with each tensor converted."""
    return map_leaves(lambda leaf: convert(leaf) if torch.is_tensor(leaf) else leaf, tidied(output, _as_nest))


def _as_nest(output: Any) -> Any:
    """A list that holds tensors is several outputs. Any other has one value per instance."""
    if isinstance(output, list) and any(map(torch.is_tensor, _pytree.tree_leaves(output))):
        return tuple(output)
    return vars(output) if dataclasses.is_dataclass(output) and not isinstance(output, Mapping) else output


def _to_torch(tensor: Tensor, device: torch.device, to_bfloat16: bool) -> Any:
    if isinstance(tensor, SparseTensor):
        indices, values = torch.from_numpy(tensor.indices), torch.from_numpy(tensor.values)
        result = torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=True)
        result = result.coalesce().to(device)
    elif tensor.dtype == object:
        return tensor.tolist()
    else:
        result = torch.from_numpy(np.ascontiguousarray(tensor))
        if device.type == "cuda":
            result = result.pin_memory().to(device, non_blocking=True)
    return result.bfloat16() if to_bfloat16 and result.is_floating_point() else result


def _snapshot(module: torch.nn.Module) -> torch.nn.Module:
    # Copied straight to the CPU, so that a model on a GPU needs no second copy there.
    copies: dict[int, Any] = {}
    for parameter in module.parameters():
        if type(parameter) is torch.nn.Parameter:
            copies[id(parameter)] = torch.nn.Parameter(parameter.detach().to("cpu", copy=True), False)
    for part in module.modules():
        # weight_norm and pruning leave computed tensors behind, which deepcopy refuses.
        for value in vars(part).values():
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                copies[id(value)] = value.detach().to("cpu", copy=True)
            elif type(value) is object:  # a sentinel, which is nothing but its identity
                copies[id(value)] = value
    try:
        module = moved(copy.deepcopy(module, copies), torch.device("cpu")).eval()
    except Exception as error:
        raise refusal(module, "the model", error) from error
    weights = itertools.chain(module.parameters(), module.buffers())
    private = {each.data_ptr() for each in weights if _has_plain_storage(each)}
    return with_own_code(module, private)  # type: ignore[no-any-return]


def _has_plain_storage(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided


def _first_layer_inputs(module: torch.nn.Module, name: str, dtype: str | None) -> Specs | None:
    layer = next((part for part in module.modules() if list(part.parameters(recurse=False))), None)
    if isinstance(layer, torch.nn.Linear):
        return {name: TensorSpec(dtype, (layer.in_features,))}
    if isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag):
        return {name: TensorSpec("int64", (None,))}
    if isinstance(layer, torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d):
        return {name: TensorSpec(dtype, (layer.in_channels, *[None] * len(layer.kernel_size)))}
    return None
