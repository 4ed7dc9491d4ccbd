"""A registry's Protobuf schemas as descriptors, whether it gives them so or as text."""

from __future__ import annotations

import base64
import importlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ....core.errors import require
from .client import EXTRA

_MODULES = {"google": "google", "confluent": "confluent_kafka.schema_registry.confluent"}
"""Where the files are that every producer has, and no registry need hold."""


def is_built_in(file_name: str) -> bool:
    return file_name.startswith(("google/protobuf/", "google/type/", "confluent/"))


def descriptors_of(schemas: Mapping[str, str]) -> list[Any]:
    """With the built-in files that they import. In both, each file follows those that it needs."""
    files: dict[str, Any] = {}
    for name, text in schemas.items():
        try:
            file = _types().FileDescriptorProto.FromString(base64.b64decode(text, validate=True))
        except ValueError:
            _add_built_ins(files, re.findall(r"""\bimport\s+(?:\w+\s+)?["']([\w/.]+)["']""", text))
            file = _compiled(text, files.values())
        _add_built_ins(files, file.dependency)
        file.name, files[name] = name, file
    return list(files.values())


def _add_built_ins(files: dict[str, Any], imports: Iterable[str]) -> None:
    for name in filter(is_built_in, imports):
        folder, _, rest = name.removesuffix(".proto").partition("/")
        module = importlib.import_module(f"{_MODULES[folder]}.{rest.replace('/', '.')}_pb2")
        file = _types().FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        _add_built_ins(files, file.dependency)
        file.name, files[name] = name, file


def _compiled(text: str, importable: Iterable[Any]) -> Any:
    """Imports come as descriptors, so no name from the registry becomes a path."""
    require("grpc_tools", "protoc")
    file_set = _types().FileDescriptorSet
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "zs_schema.proto").write_text(text, "utf-8")
        Path(folder, "in").write_bytes(file_set(file=importable).SerializeToString())
        flags = ["-I.", "--descriptor_set_in=in", "--descriptor_set_out=out", "zs_schema.proto"]
        done = subprocess.run(
            [sys.executable, "-m", "grpc_tools.protoc", *flags], cwd=folder, capture_output=True, text=True
        )
        if done.returncode:
            raise ValueError(f"protoc says {done.stderr}")
        return file_set.FromString(Path(folder, "out").read_bytes()).file[0]


def _types() -> Any:
    return require("google.protobuf.descriptor_pb2", EXTRA)
