"""torch modules, exported programs and TorchScript. This file alone may be imported without importing torch."""

from __future__ import annotations

import shutil
import sys
import zipfile
from pathlib import Path
from typing import Any

from ....core.errors import ConfigError, describe, require_torch
from ...base import Package, Recipe
from ...files import WEIGHTS, refuse_foreign
from ...opening import ModelKind, Opener
from ...saved.parts import write_model_file, write_pickle


class TorchKind(ModelKind):
    suffixes = (".pt2", ".pt", ".pth", ".torchscript", ".ts")

    def open_object(self, model: Any, opener: Opener) -> Recipe | None:
        if (torch := sys.modules.get("torch")) is None:  # Whoever holds a torch object has imported torch.
            return None
        from .files import ExportedModel, ScriptModel
        from .module import TorchModule

        if isinstance(model, torch.export.ExportedProgram):
            return ExportedModel(model)
        if isinstance(model, torch.jit.ScriptModule):
            return ScriptModel(model)
        if not isinstance(model, torch.nn.Module):
            return None
        if not opener.options.method and _has_own_predict_step(model):
            raise ConfigError(
                f"{type(model).__name__} has a predict_step, whose answers may differ from forward's; pass "
                'zs.Model(model, method="predict_step"), or method="forward"'
            )
        return TorchModule(model)

    def open_file(self, path: Path, opener: Opener) -> Recipe:
        """Whatever its name, since people give torch's files any."""
        if not zipfile.is_zipfile(path):
            refuse_foreign(path)
        require_torch()
        from .files import open_torch_file

        return open_torch_file(path, opener.trust)

    def save(self, package: Package, folder: Path) -> dict[str, Any] | None:
        if "torch" not in sys.modules:
            return None
        from .files import ExportedModel, ScriptModel
        from .module import TorchModule

        recipe = package.recipe
        if type(recipe) is ExportedModel or type(recipe) is ScriptModel:
            return write_model_file(
                folder, recipe.file_name, recipe.archive.tofile, getattr(recipe, "options", None)
            )
        return _save_module(package, folder) if type(recipe) is TorchModule else None


def _has_own_predict_step(module: Any) -> bool:
    """Lightning's own only calls ``forward``."""
    home = getattr(getattr(type(module), "predict_step", None), "__module__", "lightning")
    return home.partition(".")[0] not in ("lightning", "pytorch_lightning")


def _save_module(package: Package, folder: Path) -> dict[str, Any] | None:
    from .exporting import export_verified

    try:
        return write_model_file(folder, "model.pt2", lambda path: export_verified(package, path))
    except OSError:
        raise
    except Exception as error:
        shutil.rmtree(folder / WEIGHTS)
        reason = f"the module is pickled, since it could not be exported ({describe(error)[:300]})"
        return write_pickle(folder, "model", package.recipe, reason)
