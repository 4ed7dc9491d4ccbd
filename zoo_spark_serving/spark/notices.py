"""A worker's warning, shown on the driver: few people read an executor's log."""

from __future__ import annotations

import functools
import logging
import pickle
import weakref
from dataclasses import dataclass
from typing import Any

from pyspark import AccumulatorParam
from pyspark.sql import SparkSession

from .session import is_local
from .shipping import is_connect

log = logging.getLogger(__name__)

_by_context: weakref.WeakKeyDictionary[Any, Notices] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Notices:
    accumulator: bytes | None = None
    """Pickled, since a task that holds a live one reports to the driver even with nothing to say."""

    @classmethod
    def of(cls, spark: SparkSession) -> Notices:
        # Connect has no accumulators, and local workers write to the driver's own terminal.
        if is_connect(spark) or is_local((context := spark.sparkContext).master):
            return cls()
        if context not in _by_context:
            _by_context[context] = cls(pickle.dumps(context.accumulator(frozenset(), _Logging())))
        return _by_context[context]

    @functools.cache  # noqa: B019  Once in each worker.
    def warn(self, text: str) -> None:
        accumulator = self.accumulator and pickle.loads(self.accumulator)
        if accumulator:
            accumulator.add(frozenset([text]))
        else:
            log.warning(text)


class _Logging(AccumulatorParam):
    """Runs on a worker when it adds a text, and on the driver when the task has ended."""

    def zero(self, value: frozenset[str]) -> frozenset[str]:
        return frozenset()

    def addInPlace(self, seen: frozenset[str], texts: frozenset[str]) -> frozenset[str]:
        for text in texts - seen:
            log.warning(text)
        return seen | texts
