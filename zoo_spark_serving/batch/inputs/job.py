"""What to read. docs/cli.md describes each setting."""

from __future__ import annotations

from dataclasses import dataclass

from ...errors import ConfigError
from .selection import Wanted


@dataclass(frozen=True)
class InputJob:
    input: str | None = None
    input_table: str | None = None
    input_format: str | None = None
    where: str | None = None
    column: Wanted | None = None
    keep: list[str] | None = None
    many: bool = False
    reply: str | None = None
    encoding: str = "utf-8"
    delimiter: str | None = None
    decimal: str | None = None


class NoRowsError(ConfigError):
    """The input is empty."""
