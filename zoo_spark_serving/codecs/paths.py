"""Rows that name a file, as ``Scorer(allowed_root=...)`` allows. The file's content is then the payload.

A row is not trusted, so it must never open a file outside that root.
"""

from __future__ import annotations

import functools
import os
import re
import stat
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any
from urllib.parse import unquote

import numpy as np

from ..core.errors import ConfigError, DecodeError, InputError
from ..core.tensors import Limits
from .base import Answer, Codec, DecodeOptions, Request
from .detection import read
from .formats.base import json_reply
from .reading import as_utf8, utf8
from .wire.explain import looks_like

_URI = re.compile(r"[a-zA-Z][\w+.-]+://")
_FILE_URI = re.compile(r"file:(//(localhost)?(?=/))?(?=/(?!/))")
_HADOOP_S3 = re.compile(r"^s3[an]://")
_MAX_PATH_BYTES = 4096


class PathCodec:
    """Reads the named file, then decodes it with ``codec``, or by its content where that is None."""

    name = "path"

    def __init__(self, root: str | os.PathLike[str], codec: Codec | None = None) -> None:
        text = os.fspath(root)
        if not text:
            raise ConfigError("allowed_root is empty; name the folder that rows may read from")
        local = _local(text)
        # Made absolute here, because a worker has another working directory.
        self.root = _HADOOP_S3.sub("s3://", text) if local is None else os.path.abspath(local)
        self.codec = codec

    def read(self, payload: bytes, limits: Limits) -> bytes:
        """Returns the content of the file that the payload names."""
        path, reader = _path_in(payload), _read_remote if _URI.match(self.root) else _read_local
        try:
            return reader(self.root, path, limits)
        except OSError as error:
            raise DecodeError(f"cannot read {path!r}: {error.strerror or error}") from None

    def decode(self, payload: bytes, options: DecodeOptions) -> Request:
        content = self.read(payload, options.limits)
        try:
            codec, request = read(content, self.codec, options)
        except DecodeError as error:
            raise DecodeError(f"file {_path_in(payload)!r}: {error}") from None
        return replace(request, context=(codec, request.context))

    def encode(self, tensors: Mapping[str, np.ndarray]) -> bytes:
        raise InputError("a path names a file; encode the tensors in the file's own format")

    def reply(self, answer: Answer) -> bytes:
        if not isinstance(answer.context, tuple):  # The file could not be read, so its format is unknown.
            return json_reply(answer)
        codec, context = answer.context
        return codec.reply(replace(answer, context=context))


def _path_in(payload: bytes) -> str:
    try:
        path = utf8(as_utf8(payload), "path").strip("\r\n") if len(payload) <= _MAX_PATH_BYTES else ""
    except DecodeError:
        path = ""
    if not path or re.search(r"[\x00-\x1f]", path):
        raise DecodeError(f"with allowed_root= a row names a file, but the payload is {looks_like(payload)}")
    return path


def _local(path: str) -> str | None:
    """The path on this machine, or None for a URI of another filesystem."""
    if uri := _FILE_URI.match(path):
        return path[uri.end() :]
    return None if _URI.match(path) else path


def _outside(path: str) -> DecodeError:
    return DecodeError(f"path {path!r} is outside the allowed root (allowed_root=)")


def _read_local(root: str, path: str, limits: Limits) -> bytes:
    local, root = _local(path), os.path.realpath(root)
    if local is None:
        raise _outside(path)
    # Spark's file sources write a URI with or without percent escapes.
    if local != path and not os.path.lexists(local) and "%00" not in local:
        local = unquote(local)
    target = PurePath(os.path.realpath(os.path.join(root, local)))
    if not target.is_relative_to(root):
        raise _outside(path)
    descriptor = _open_below(root, target.relative_to(root).parts)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise DecodeError(f"path {path!r} is not a regular file")
        limits.check_bytes(status.st_size, f"file {path!r}")
        with open(descriptor, "rb", closefd=False) as file:
            return file.read(status.st_size)
    finally:
        os.close(descriptor)


def _open_below(root: str, parts: tuple[str, ...]) -> int:
    """Opens the path one folder at a time and follows no link, in case one was created after the path was checked."""
    if os.open not in os.supports_dir_fd:  # Windows
        return os.open(os.path.join(root, *parts), os.O_RDONLY | getattr(os, "O_BINARY", 0))
    descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    for part in parts:
        parent = descriptor
        try:
            descriptor = os.open(part, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        finally:
            os.close(parent)
    return descriptor


def _read_remote(root: str, path: str, limits: Limits) -> bytes:
    """Reads a file below a remote root. The root alone picks the filesystem, so a row cannot choose host or options."""
    prefix = root.partition("?")[0].rstrip("/") + "/"
    relative = _HADOOP_S3.sub("s3://", path).removeprefix(prefix)
    parts = re.split(r"[/\\]", unquote(relative))
    if parts[0].endswith(":") or not parts[0] or ".." in parts:
        raise _outside(path)
    filesystem, base = _filesystem(root)
    with filesystem.open_input_file(f"{base.rstrip('/')}/{relative}") as file:
        limits.check_bytes(file.size(), f"file {path!r}")
        return file.read(file.size())


@functools.lru_cache(maxsize=8)
def _filesystem(root: str) -> tuple[Any, str]:
    from pyarrow import fs

    return fs.FileSystem.from_uri(root)
