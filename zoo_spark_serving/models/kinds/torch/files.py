"""The recipes for ``torch.export`` programs and TorchScript modules, and opening any file that torch has saved.

Neither a program nor a TorchScript module can be pickled, so each recipe holds the bytes of the model's archive.
"""

from __future__ import annotations

import contextlib
import copy
import io
import logging
import pickle
import re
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
from ...libraries import release
from ...options import Model
from .archive_audit import code_in_exported, code_in_script, members
from .module import TorchModule, method_call, numpy_name, torch_predict
from .programs import FlatProgram, describe_program

_EXPORT_ADVICE = "torch.export.save(torch.export.export(model.eval(), (batch,)), 'model.pt2')"
_ONLY_WEIGHTS = (
    "it is a state dict: weights without their architecture. Build the module, call "
    f"model.load_state_dict(...) and pass the module, or export it: {_EXPORT_ADVICE}"
)
_OLD_LAYOUTS = (
    # torch 2.6 and 2.7
    (
        "serialized_exported_program.json",
        "serialized_state_dict.pt",
        "serialized_constants.pt",
        "serialized_example_inputs.pt",
    ),
    # torch 2.8
    ("models/model.json", "data/weights/model.pt", "data/constants/model.pt", "data/sample_inputs/model.pt"),
)
"""Where old archives keep the graph, weights, constants and example. torch plans to drop its readers of these."""
_WRITER = re.compile(rb'"torch_version":\s*"(\d+\.\d+(?:\.\d+)?)')
_CUDA_IN_JSON = re.compile(rb'\{"type": "cuda", "index": (?:\d+|null)\}')
_CPU_IN_JSON = b'{"type": "cpu", "index": null}'


class ExportedModel:
    """A ``torch.export`` program."""

    def __init__(self, program: Any, archive: np.ndarray | None = None) -> None:
        self.info = describe_program(program)
        self.archive = _serialised(torch.export.save, program) if archive is None else archive

    def describe(self) -> ModelInfo:
        return self.info

    def load(self, placement: Placement) -> Predict:
        from torch.export.passes import move_to_device_pass

        with reraised(ModelError, "the exported program cannot load"), quiet_torch():
            # Devices are also written into the graph's operators, which Module.to leaves alone.
            module = FlatProgram(move_to_device_pass(read_program(self.archive), placement.device))
        return torch_predict(module, placement, self.info)


class ScriptModel:
    """A TorchScript module."""

    options: Model | None = None

    def __init__(self, script_module: Any, archive: np.ndarray | None = None) -> None:
        self.archive = _serialised(save_script, script_module) if archive is None else archive
        self.info = _describe_script(script_module)

    def describe(self) -> ModelInfo:
        return self.info

    def with_options(self, options: Model) -> ScriptModel:
        recipe, module = copy.copy(self), _read_script(self.archive, "cpu")
        recipe.options = options.over(self.options.method, self.options.params) if self.options else options
        call = method_call(module, recipe.options)
        recipe.info = _describe_script(module, call.method, call.params)
        return recipe

    def load(self, placement: Placement) -> Predict:
        with reraised(ModelError, "the TorchScript module cannot load"):
            module = _read_script(self.archive, placement.device)
            module = method_call(module, self.options) if self.options else module
        return torch_predict(module, placement, self.info)


def open_torch_file(path: Path, trust: bool) -> Recipe:
    """Opens a file that torch has saved.

    The content decides what the file is, since ``.pt`` is used for programs, TorchScript, modules and weights.
    """
    if path.suffix.lower() == ".safetensors":
        raise ConfigError(_ONLY_WEIGHTS)
    with reraised(ConfigError, f"torch {torch.__version__} cannot load it", unless=ConfigError):
        kind = _audited_kind(path, trust)
        if kind == "pickle":
            return _open_pickle(path, trust)
        archive = np.fromfile(path, np.uint8)
        if kind == "exported":
            return ExportedModel(read_program(archive), archive)
        return ScriptModel(_read_script(archive, "cpu"), archive)


def _audited_kind(path: Path, trust: bool) -> str:
    """Returns "exported", "script" or "pickle". It refuses a damaged archive, and without trust one with code."""
    start = first_bytes(path, 2)
    if start[:1] == pickle.PROTO:
        return "pickle"
    if start != b"PK":
        raise ConfigError("it is not a torch.export, TorchScript or torch.save file")
    if not zipfile.is_zipfile(path):
        raise ConfigError("the archive is cut short or damaged; copy it again")
    with zipfile.ZipFile(path) as archive:
        # torch does not verify checksums, so a flipped bit would become a wrong weight.
        # torch can also write an archive without checksums, and such an archive cannot be tested.
        has_checksums = all(entry.CRC or not entry.file_size for entry in archive.infolist())
        if has_checksums and (damaged := archive.testzip()):
            raise ConfigError(f"the archive is damaged at {damaged}; copy it again")
        names = {name for name, _ in members(archive)}
        if names & {"archive_format", "serialized_exported_program.json"}:
            kind, audit = "exported", code_in_exported
        elif "constants.pkl" in names:
            kind, audit = "script", code_in_script
        else:
            return "pickle"
        if not trust and (finding := audit(archive)):
            require_trust(trust, f"it holds {finding}")
    return kind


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
        raise ConfigError(_ONLY_WEIGHTS)
    raise ConfigError(f"it holds a {type(loaded).__name__}, not a model")


@contextlib.contextmanager
def quiet_torch() -> Iterator[None]:
    """Hides deprecation notices and logged tracebacks that the user can do nothing about."""
    with warnings.catch_warnings(), contextlib.ExitStack() as restore:
        warnings.simplefilter("ignore")
        for logger in map(logging.getLogger, ("torch.export", "torch._export", "torch.fx")):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


def _serialised(save: Any, model: Any) -> np.ndarray:
    buffer = io.BytesIO()
    with reraised(ConfigError, "the model cannot be serialised for the workers"), quiet_torch():
        save(model, buffer)
    return np.frombuffer(buffer.getvalue(), np.uint8)


def read_program(content: np.ndarray) -> Any:
    """Loads a ``torch.export`` archive onto the CPU, whichever version of torch wrote it."""
    with quiet_torch(), zipfile.ZipFile(file := _without_gpus(content)) as archive:
        entries = dict(members(archive))
        try:
            for layout in _OLD_LAYOUTS:
                if entries.keys() >= set(layout):
                    from torch._export.serde.serialize import SerializedArtifact, deserialize

                    return deserialize(SerializedArtifact(*(archive.read(entries[name]) for name in layout)))
            file.seek(0)
            return torch.export.load(file)
        except Exception as error:  # Another version's archive can fail in any way.
            graphs = (archive.read(entries[layout[0]]) for layout in _OLD_LAYOUTS if layout[0] in entries)
            found, ours = _WRITER.search(next(graphs, b"")), torch.__version__
            if found is None or release(writer := found[1].decode("ascii")) == release(ours):
                raise
            if release(writer) > release(ours):
                raise ConfigError(
                    f"it needs torch {writer}, which wrote it, and this is {ours}; upgrade torch, or "
                    f"save the model again under torch {ours}"
                ) from error
            raise ConfigError(
                f"torch {writer} wrote it, and {ours} cannot load it: {describe(error)}"
            ) from error


def _without_gpus(content: np.ndarray) -> io.BytesIO:
    """Rewrites an archive that was exported on a GPU, since ``torch.export.load`` has no ``map_location``."""
    with zipfile.ZipFile(original := io.BytesIO(content.data)) as source:
        texts = {name: source.read(name) for name in source.namelist() if name.endswith(".json")}
        if not any(map(_CUDA_IN_JSON.search, texts.values())):
            return original
        with zipfile.ZipFile(rewritten := io.BytesIO(), "w") as target:
            for name in source.namelist():
                member = _CUDA_IN_JSON.sub(_CPU_IN_JSON, texts[name]) if name in texts else source.read(name)
                target.writestr(name, _saved_for_cpu(member))
    return rewritten


def _saved_for_cpu(member: bytes) -> bytes:
    """Saves an archive's member again with its tensors on the CPU, if that member is a ``torch.save`` file.

    The example inputs are such files, and in older archives so are the weights. Other members stay as they are.
    """
    with contextlib.suppress(pickle.UnpicklingError, RuntimeError):
        if member.startswith(b"PK\x03\x04"):
            torch.save(torch.load(io.BytesIO(member), "cpu", weights_only=True), saved := io.BytesIO())
            return saved.getvalue()
    return member


def _read_script(archive: np.ndarray, device: str) -> Any:
    with quiet_torch():
        return load_script(io.BytesIO(archive.data), map_location=device).eval()


def _describe_script(module: Any, method: str = "forward", params: Collection[str] = ()) -> ModelInfo:
    if not hasattr(module, "forward"):
        raise ConfigError("the TorchScript module has no forward method")
    _refuse_traced_training(module)
    inputs = [each for each in getattr(module, method).schema.arguments if each.name not in ("self", *params)]
    floats = (numpy_name(weight.dtype) for weight in module.parameters() if weight.is_floating_point())
    return ModelInfo(
        input_names=tuple(each.name for each in inputs),
        required_inputs=sum(not each.has_default_value() for each in inputs),
        float_dtype=next(floats, None),
    )


def _refuse_traced_training(module: Any) -> None:
    """Refuses a module traced in training mode. The trace holds that mode as constants, which ``eval()`` ignores."""
    graph = module.inlined_graph  # Its nodes are only valid while this variable keeps it alive.
    for node in graph.nodes():
        if node.kind() in ("aten::dropout", "aten::feature_dropout"):  # (input, p, train)
            training = node.inputsAt(2).toIValue() is True and node.inputsAt(1).toIValue() != 0
        elif node.kind() == "aten::batch_norm":  # (input, weight, bias, running_mean, running_var, training)
            training = node.inputsAt(5).toIValue() is True and str(node.inputsAt(3).type()) != "NoneType"
        else:
            continue
        if training:
            raise ConfigError(
                f"the module was traced in training mode ({node.kind()}), so its results would be random or "
                "depend on other rows; call model.eval() and trace or export it again"
            )
