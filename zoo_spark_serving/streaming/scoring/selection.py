"""``fields`` and ``keep``: which names are columns, and which are looked for in each event."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, SparkSession
from pyspark.sql import functions as F

from ...core.columns.table import table_in
from ...core.errors import ConfigError, concerning, did_you_mean
from ...core.tensors import BYTES, STRING, Specs, show_specs
from ...planning.job import Job
from ...planning.planner import Planner
from ...reading.base import InputColumns
from ...reading.events.fields import Events, parts_of
from ...reading.tables import named_columns
from ...spark.schema import column_named, find_column, input_column
from ...spark.transform import plan_for, source_in
from ..base import Messages

Fields = str | Sequence[str] | Mapping[str, str]

KEPT = "_kept"
"""The result column that holds the fields kept from an event."""
_IN_AN_ANSWER = ("predictions", "model_version", "error", "shadow")


@dataclass(frozen=True)
class Selection:
    messages: Messages
    fields: Fields | None
    keep: dict[str, str]
    """The field or column to copy under each name."""
    optional: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, messages: Messages, fields: Fields | None, keep: Fields | None, optional: Fields | None = None
    ) -> Selection:
        if fields is not None:
            _names_in(fields, "fields")
        return cls(
            messages,
            fields,
            {} if keep is None else _by_output_name(keep),
            tuple(_names_in(optional or [], "optional")),
        )

    def kept(self) -> dict[str, Column]:
        """As a table has them."""
        columns = self.kept_columns()
        return {name: columns[name] if name in columns else F.col(KEPT)[name] for name in self.keep}

    def kept_columns(self) -> dict[str, Column]:
        frame = self.messages.frame
        return {
            n: find_column(frame, path, "keep")[0] for n, path in self.keep.items() if self._is_column(path)
        }

    def plan(self, planner: Planner, reply: Any) -> tuple[Job, list[Column]]:
        """The job, and the columns that it reads."""
        messages, setup, frame = self.messages, planner.setup, self.messages.frame
        many = messages.holds_requests and (self.fields is None or reply is not None)
        options = {"many": many, "reply": reply, "timings": True, "is_served": True}
        keys = [
            name for name in setup.info.key_columns if messages.holds_requests and name not in frame.columns
        ]
        keep = {name: path for name, path in self.keep.items() if not self._is_column(path)}
        if not (keys or keep or self._reads_events(planner)):
            self._check_optional([])
            source = source_in(frame, self.fields or messages.input, setup)
            source = dataclasses.replace(source, text_is_literal=self.fields is not None)
            return plan_for(planner, frame, source, **options)[:2]
        assert messages.input is not None
        with concerning("fields") if self.fields else contextlib.nullcontext():
            events = self._events_for(planner)
            columns = tuple(dict.fromkeys(name for name in events.source.columns if self._is_column(name)))
            events = dataclasses.replace(
                events, message=messages.input, columns=columns, optional=self.optional, keys=tuple(keys), keep=keep,
                keeps_json=reply is not None, registry=messages.registry, zone=_zone_of(frame.sparkSession),
            )  # fmt: skip
            job = planner.plan(events.source, events=events, **options)
            assert job.plan.events is not None
            if not events.or_requests:
                _check_count(job.plan.events.source, job.plan.signature.inputs)
        self._check_optional(events.input_fields)
        inputs = [input_column(frame, name) for name in columns]
        dataclasses.replace(job.plan.events.source, columns=columns).check_types([type for _, type in inputs])
        routing = (
            F.lit(None) if n in keys else find_column(frame, n, "routing key")[0]
            for n in setup.info.key_columns
        )
        read = [
            column_named(messages.input),
            *(column for column, _ in inputs),
            *(key.cast("string") for key in routing),
        ]
        return job, read

    def _check_optional(self, fields: list[str]) -> None:
        for name in (name for name in self.optional if name not in fields):
            raise ConfigError(
                f"optional: {name!r} is no field that the model takes; {did_you_mean(name, fields)}"
            )

    def _is_column(self, name: str) -> bool:
        named = self.messages.named
        return not self.messages.holds_requests or name in named or name.partition(".")[0] in named

    def _reads_events(self, planner: Planner) -> bool:
        if not self.messages.holds_requests:
            return False
        if self.fields is not None:
            return not all(map(self._is_column, _names_in(self.fields, "fields")))
        table = planner.setup.table
        return self.messages.registry is not None or (table is not None and not table.by_position)

    def _events_for(self, planner: Planner) -> Events:
        specs, fields = planner.signature().inputs, self.fields
        if not isinstance(fields, str | Mapping | None) and len(fields) == 1 and not _takes_one_value(specs):
            (fields,) = fields
        table = table_in(specs)
        if isinstance(fields, str) and table and len(table.columns) == 1:
            fields = [fields]
        if fields is None or (table and isinstance(fields, str) and not self._is_column(fields)):
            names = tuple(table.names if table else specs)
            source = InputColumns("named", names, names, for_table=bool(table))
            return Events(source, within=fields, or_requests=True)
        return Events(_with_own_names(source_in(self.messages.frame, fields, planner.setup), specs))


def _zone_of(spark: SparkSession) -> str:
    """A region or an offset. Java also takes names such as PST and GMT+8."""
    zones = spark._jvm.java.time.ZoneId
    name = zones.of(spark.conf.get("spark.sql.session.timeZone"), zones.SHORT_IDS).normalized().getId()
    return "UTC" if name == "Z" else name


def _names_in(given: Any, argument: str) -> list[str]:
    names = (
        [given] if isinstance(given, str) else list(given.values()) if isinstance(given, Mapping) else given
    )
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ConfigError(
            f"{argument} must be a field's name, a list of them, or {{name: field}}, got {given!r}"
        )
    if argument == "fields" and not names:
        raise ConfigError("fields is empty; name those that the model takes, or leave it out")
    with concerning(argument):
        return [name for name in names if parts_of(name)]


def _by_output_name(keep: Fields) -> dict[str, str]:
    """A nested field goes by the last part of its name, as it does in Spark."""
    paths = _names_in(keep, "keep")
    paths = paths if isinstance(keep, Mapping) else list(dict.fromkeys(paths))
    names = list(map(str, keep)) if isinstance(keep, Mapping) else [parts_of(path)[-1] for path in paths]
    counts = Counter(name.lower() for name in [*names, *_IN_AN_ANSWER])
    for name, path in reversed(list(zip(names, paths, strict=True))):
        if counts[name.lower()] > 1:
            other = path.replace(".", "_") if "." in path else f"event_{path}"
            raise ConfigError(
                f"keep: the answer would have two fields called {name!r}; give each its name, as in "
                f"{{{other!r}: {path!r}}} (--keep {other}={path})"
            )
    return dict(zip(names, paths, strict=True))


def _takes_one_value(specs: Specs) -> bool:
    if table := table_in(specs):
        return len(table.columns) == 1
    spec = next(iter(specs.values()))
    return len(specs) == 1 and spec.shape in ((), (1,)) and spec.dtype not in (STRING, BYTES)


def _with_own_names(source: InputColumns, specs: Specs) -> InputColumns:
    """``user.age`` feeds ``age``, unless the model has a ``user.age``."""
    if source.kind != "features":
        return source
    known = table.names if (table := table_in(specs)) else list(specs)
    return dataclasses.replace(
        source, inputs=tuple(n if n in known else parts_of(n)[-1] for n in source.columns)
    )


def _check_count(source: InputColumns, specs: Specs) -> None:
    """A DataFrame's rows would show these faults to the driver. In a stream they would fail every message."""
    if table := table_in(specs):
        named_columns(source, table, [pa.null()] * len(source.columns))
    elif source.kind == "features":
        spec, count = next(iter(specs.values())), len(source.columns)
        size = count if None in spec.shape else math.prod(size or 0 for size in spec.shape)
        if len(specs) > 1 or spec.dtype in (STRING, BYTES) or size != count:
            raise ConfigError(
                f"a list makes one vector of {count} numbers, but the model takes {show_specs(specs)}"
            )
