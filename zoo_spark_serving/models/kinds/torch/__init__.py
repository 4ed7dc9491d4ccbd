"""torch modules, ``torch.export`` programs and TorchScript as models.

``module.py`` runs modules. ``files.py`` opens torch's files, once ``archive_audit.py`` has found no code in them.
``exporting.py`` saves a module as a program, and ``programs.py`` reads what a program takes. This file is imported
for every model, so it imports torch and those files only when a torch model is at hand.
"""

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
from ...saved import write_model_file, write_pickle


class TorchKind(ModelKind):
    """These are modules, ``torch.export`` programs and ``.pt2`` files, TorchScript, and modules pickled by
    ``torch.save``.

    A module is copied and put in eval mode. A program with a fixed batch size gets batches that are padded and
    split to fit. A state dict is refused, since it has no architecture. So is a graph that was exported in training
    mode. A Lightning module with its own ``predict_step`` needs a ``method``.

    A pickled module needs ``trust=True``. So does a ``.pt2`` file with pickled objects, compiled libraries or
    custom operators, and TorchScript that reads or writes files.
    """

    suffixes = (".pt2", ".pt", ".pth", ".torchscript", ".ts")

    def open_object(self, model: Any, opener: Opener) -> Recipe | None:
        if (torch := sys.modules.get("torch")) is None:  # Without that import, no torch object can exist.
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
        """Takes a file with any name, since people name torch's files freely."""
        if not zipfile.is_zipfile(path):
            refuse_foreign(path)
        require_torch()
        from .files import open_torch_file

        return open_torch_file(path, opener.trust)

    def save(self, package: Package, folder: Path) -> dict[str, Any] | None:
        if "torch" not in sys.modules:
            return None
        from .exporting import export_verified
        from .files import ExportedModel, ScriptModel
        from .module import TorchModule

        recipe = package.recipe
        if type(recipe) is ExportedModel:
            return write_model_file(folder, "model.pt2", recipe.archive.tofile)
        if type(recipe) is ScriptModel:
            return write_model_file(folder, "model.pt", recipe.archive.tofile, recipe.options)
        if type(recipe) is not TorchModule:
            return None
        try:
            return write_model_file(folder, "model.pt2", lambda path: export_verified(package, path))
        except OSError:
            raise
        except Exception as error:  # An export runs the user's code, and torch has many errors of its own.
            shutil.rmtree(folder / WEIGHTS)
            reason = f"the module is pickled, since it could not be exported ({describe(error)[:300]})"
            return write_pickle(folder, "model", recipe, reason)


def _has_own_predict_step(module: Any) -> bool:
    """The ``predict_step`` that a module inherits from Lightning does not count, since it only calls ``forward``."""
    home = getattr(getattr(type(module), "predict_step", None), "__module__", "lightning")
    return home.partition(".")[0] not in ("lightning", "pytorch_lightning")
