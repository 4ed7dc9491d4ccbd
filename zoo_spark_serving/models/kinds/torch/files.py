"""``torch.export`` programs and TorchScript modules, from memory or from files."""

from __future__ import annotations

import contextlib
import copy
import io
import logging
import pickle
import warnings
import zipfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

# Recent releases no longer re-export these from torch.jit, but still read and write the format.
from torch.jit._serialization import load as load_script
from torch.jit._serialization import save as save_script

from ....core.errors import ConfigError, ModelError, describe, require_trust, reraised
from ...base import ModelInfo, Placement, Predict, Recipe
from ...files import first_bytes
from ...options import Model
from . import archive_audit
from .archives import read_program
from .module import TorchModule, calling, torch_predict
from .programs import FlatProgram, describe_program

_EXPORT_ADVICE = "torch.export.save(torch.export.export(model.eval(), (batch,)), 'model.pt2')"


class ExportedModel:
    """A ``torch.export`` program, held as its archive: the program itself does not pickle."""

    file_name = "model.pt2"

    def __init__(self, program: Any, archive: np.ndarray | None = None) -> None:
        self.info = describe_program(program)
        self.archive = _serialised(torch.export.save, program) if archive is None else archive

    def describe(self) -> ModelInfo:
        return self.info

    def program(self) -> Any:
        """A fresh copy of the program."""
        return _load_program(self.archive)

    def load(self, placement: Placement) -> Predict:
        from torch.export.passes import move_to_device_pass

        with reraised(ModelError, "the exported program cannot load"), quiet_torch():
            # Devices are also written into the graph's operators, which Module.to leaves alone.
            module = FlatProgram(move_to_device_pass(self.program(), placement.device))
        return torch_predict(module, placement, self.info)


class ScriptModel:
    """A TorchScript module, held as its archive."""

    file_name = "model.pt"
    options: Model | None = None

    def __init__(self, script_module: Any, archive: np.ndarray | None = None) -> None:
        self.archive = _serialised(save_script, script_module) if archive is None else archive
        self.info = _describe_script(script_module)

    def describe(self) -> ModelInfo:
        return self.info

    def with_options(self, options: Model) -> ScriptModel:
        recipe, module = copy.copy(self), _load_script(self.archive, "cpu")
        recipe.options = options.over(self.options.method, self.options.params) if self.options else options
        call = calling(module, recipe.options)
        recipe.info = _describe_script(module, call.method, call.params)
        return recipe

    def load(self, placement: Placement) -> Predict:

        with reraised(ModelError, "the TorchScript module cannot load"):
            module = _load_script(self.archive, placement.device)
            module = calling(module, self.options) if self.options else module
        return torch_predict(module, placement, self.info)


def open_torch_file(path: Path, trust: bool) -> Recipe:
    """The content decides what a file is: ``.pt`` is used for all four kinds."""
    if path.suffix.lower() == ".safetensors":
        raise _weights_only_error()
    with reraised(ConfigError, f"torch {torch.__version__} cannot load it", unless=ConfigError):
        kind = _audited_kind(path, trust)
        if kind == "pickle":
            return _open_pickle(path, trust)
        archive = np.fromfile(path, np.uint8)
        if kind == "exported":
            return ExportedModel(_load_program(archive), archive)
        return ScriptModel(_load_script(archive, "cpu"), archive)


def _audited_kind(path: Path, trust: bool) -> str:
    start = first_bytes(path, 2)
    if start[:1] == pickle.PROTO:
        return "pickle"
    if start != b"PK":
        raise ConfigError("it is not a torch.export, TorchScript or torch.save file")
    if not zipfile.is_zipfile(path):
        raise ConfigError("the archive is cut short or damaged; copy it again")
    with zipfile.ZipFile(path) as archive:
        if damaged := _damaged_member(archive):
            raise ConfigError(f"the archive is damaged at {damaged}; copy it again")
        names = {name for name, _ in archive_audit.members(archive)}
        if names & {"archive_format", "serialized_exported_program.json"}:
            kind, audit = "exported", archive_audit.code_in_exported
        elif "constants.pkl" in names:
            kind, audit = "script", archive_audit.code_in_script
        else:
            return "pickle"
        if not trust and (finding := audit(archive)):
            require_trust(trust, f"it holds {finding}")
    return kind


def _damaged_member(archive: zipfile.ZipFile) -> str | None:
    """torch does not check the sums, so a flipped bit would become a wrong weight. It can also omit them."""
    has_sums = all(entry.CRC or not entry.file_size for entry in archive.infolist())
    return archive.testzip() if has_sums else None


def _open_pickle(path: Path, trust: bool) -> Recipe:

    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        require_trust(trust, "it holds pickled Python objects", f"or export the model: {_EXPORT_ADVICE}")
        try:
            loaded = torch.load(path, map_location="cpu", weights_only=False)
        except (ImportError, AttributeError) as error:
            raise ConfigError(
                f"it was pickled with a class that cannot be imported here ({describe(error)}); make that "
                f"class importable, or export the model where it is: {_EXPORT_ADVICE}"
            ) from error
    if isinstance(loaded, torch.nn.Module):
        return TorchModule(loaded)
    if isinstance(loaded, Mapping):
        raise _weights_only_error()
    raise ConfigError(f"it holds a {type(loaded).__name__}, not a model")


def _weights_only_error() -> ConfigError:
    return ConfigError(
        "it is a state dict: weights without their architecture. Build the module, call "
        f"model.load_state_dict(...) and pass the module, or export it: {_EXPORT_ADVICE}"
    )


@contextlib.contextmanager
def quiet_torch() -> Iterator[None]:
    """Hides deprecation notices and logged tracebacks that the user can do nothing about."""
    loggers = [logging.getLogger(name) for name in ("torch.export", "torch._export", "torch.fx")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for logger in loggers:
            logger.setLevel(logging.CRITICAL)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


def _serialised(save: Any, model: Any) -> np.ndarray:
    buffer = io.BytesIO()
    with reraised(ConfigError, "the model cannot be serialised for the workers"), quiet_torch():
        save(model, buffer)
    return np.frombuffer(buffer.getvalue(), np.uint8)


def _load_program(archive: np.ndarray) -> Any:
    with quiet_torch():
        return read_program(archive.data)


def _load_script(archive: np.ndarray, device: str) -> Any:
    with quiet_torch():
        return load_script(io.BytesIO(archive.data), map_location=device).eval()


def _describe_script(module: Any, method: str = "forward", params: Collection[str] = ()) -> ModelInfo:
    if not hasattr(module, "forward"):
        raise ConfigError("the TorchScript module has no forward method")
    _refuse_traced_training(module)
    arguments = [
        each for each in getattr(module, method).schema.arguments if each.name not in ("self", *params)
    ]
    floats = [weight.dtype for weight in module.parameters() if weight.is_floating_point()]
    dtype = str(floats[0]).removeprefix("torch.") if floats else None
    return ModelInfo(
        input_names=tuple(argument.name for argument in arguments),
        required_inputs=sum(not argument.has_default_value() for argument in arguments),
        float_dtype="float32" if dtype == "bfloat16" else dtype,
    )


def _refuse_traced_training(module: Any) -> None:
    """A trace keeps the mode that it was made in as constants, which ``eval()`` cannot change."""
    graph = module.inlined_graph  # Its nodes live only as long as it does.
    for node in graph.nodes():
        if node.kind() in ("aten::dropout", "aten::feature_dropout"):
            training = node.inputsAt(2).toIValue() is True and node.inputsAt(1).toIValue() != 0
        elif node.kind() == "aten::batch_norm":
            training = node.inputsAt(5).toIValue() is True and str(node.inputsAt(3).type()) != "NoneType"
        else:
            continue
        if training:
            raise ConfigError(
                f"the module was traced in training mode ({node.kind()}), so its results would be random or "
                "depend on other rows; call model.eval() and trace or export it again"
            )
