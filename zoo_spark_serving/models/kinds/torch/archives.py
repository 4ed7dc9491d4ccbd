"""Reading a ``torch.export`` archive, whichever version of torch wrote it."""

from __future__ import annotations

import re
import zipfile
from typing import Any

import torch

from ....core.errors import ConfigError, describe
from ...libraries import release
from .archive_audit import members
from .devices import archive_for_cpu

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
"""The graph, the weights, the constants and the example. torch has marked its readers of these for removal."""
_WRITER = re.compile(rb'"torch_version":\s*"(\d+\.\d+(?:\.\d+)?)')


def read_program(content: Any) -> Any:
    with zipfile.ZipFile(file := archive_for_cpu(content)) as archive:
        entries = dict(members(archive))
        try:
            for layout in _OLD_LAYOUTS:
                if entries.keys() >= set(layout):
                    return _from_parts(*(archive.read(entries[name]) for name in layout))
            file.seek(0)
            return torch.export.load(file)
        except Exception as error:
            graphs = (archive.read(entries[layout[0]]) for layout in _OLD_LAYOUTS if layout[0] in entries)
            writer = _WRITER.search(next(graphs, b""))
            if writer is None or release(writer[1].decode()) == release(torch.__version__):
                raise
            raise _other_torch(writer[1].decode(), error) from error


def _from_parts(*parts: bytes) -> Any:
    from torch._export.serde.serialize import SerializedArtifact, deserialize

    return deserialize(SerializedArtifact(*parts))


def _other_torch(writer: str, error: Exception) -> ConfigError:
    if release(writer) > release(torch.__version__):
        return ConfigError(
            f"it needs torch {writer}, which wrote it, and this is {torch.__version__}; upgrade torch, or "
            f"save the model again under torch {torch.__version__}"
        )
    return ConfigError(f"torch {writer} wrote it, and {torch.__version__} cannot load it: {describe(error)}")
