"""What the driver decided about a stream's events."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import pyarrow as pa

from ..columns import InputColumns
from .registry.client import Registry


@dataclass(frozen=True)
class Events:
    """How the model's inputs are found in each message."""

    source: InputColumns
    """What feeds the model. A name is a field of the event, unless it is among ``columns``."""
    message: str = "value"
    """The column that holds the message."""
    columns: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    """The fields that may be absent, and then count as missing values."""
    within: str | None = None
    """The field that holds ``source``'s fields, where that is not the event itself."""
    or_requests: bool = False
    """The model chose the names, not the user. So a message may as well be a request in a wire format."""
    keys: tuple[str, ...] = ()
    """The routing keys that are fields."""
    keep: Mapping[str, str] = field(default_factory=dict)
    """The field to copy under each name."""
    keeps_json: bool = False
    """A kept string gets its quotes too."""
    registry: Registry | None = None
    zone: str = "UTC"
    """The Spark session's."""

    @property
    def read_from(self) -> InputColumns:
        return InputColumns("column", (self.message, *self.columns))

    @property
    def input_fields(self) -> list[str]:
        return [name for name in self.source.columns if name not in self.columns]

    @property
    def counted(self) -> list[str]:
        """The fields whose absence is counted, since it need not be an error."""
        return list(dict.fromkeys([*self.input_fields, *self.keep.values()]))

    @property
    def results(self) -> list[tuple[str, pa.DataType]]:
        """``absent`` is set in a slice's first row: its events, then how many lacked each of ``counted``."""
        kept = pa.struct([(name, pa.string()) for name in self.keep])
        return [("kept", kept)] * bool(self.keep) + [("absent", pa.list_(pa.int64()))]
