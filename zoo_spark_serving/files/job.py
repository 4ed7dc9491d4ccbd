"""What to read. docs/files.md describes each setting."""

from __future__ import annotations

from dataclasses import dataclass

from ..batch.report import LeftOut
from ..core.errors import ConfigError
from .selection import Wanted

EXAMPLES = 3
"""How many of the files or rows that are left out for one reason are named."""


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
    missing: list[str] | None = None


class NoRowsError(ConfigError):
    """The input has no rows, or none for which ``where`` holds."""

    def __init__(self, message: str = "the input has no rows", left_out: tuple[LeftOut, ...] = ()) -> None:
        named = (
            f"; {each.unit} left out ({each.reason}): {each.count:,}, such as {each.examples[0]}"
            for each in left_out
        )
        super().__init__(message + "".join(named))
        self.left_out = left_out
