"""Serves a model on a stream: ``serve(scorer, source, sink, checkpoint=...)``.

``serving.py`` sets a job up. Each micro-batch then goes from a source (``kafka/``, ``redis/``, ``files.py``)
through ``flow/`` on the driver and ``task.py`` on the workers, to a sink (``kafka/``, ``redis/``, ``tables.py``).
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .base import Messages, Output, Sink, Source
    from .files import FileSource
    from .kafka.sink import KafkaSink
    from .kafka.source import KafkaSource
    from .redis.queue import RedisSink, RedisSource
    from .serving import serve
    from .tables import ForeachBatchSink, ParquetSink, TableSink
    from .versions.folder import ModelVersions

__all__ = [
    "FileSource", "ForeachBatchSink", "KafkaSink", "KafkaSource", "Messages", "ModelVersions", "Output",
    "ParquetSink", "RedisSink", "RedisSource", "Sink", "Source", "TableSink", "serve",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """Imports the public names on first use, since Spark's workers import this package and need few of them."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import base, serving, tables

    return next(getattr(module, name) for module in (base, tables, serving) if hasattr(module, name))
