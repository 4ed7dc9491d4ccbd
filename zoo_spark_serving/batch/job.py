"""What to read and write. docs/cli.md describes each setting."""

from __future__ import annotations

from dataclasses import dataclass

from .selection import Wanted


@dataclass(frozen=True)
class FileJob:
    input: str
    output: str
    column: Wanted | None = None
    overwrite: bool = False
    keep: list[str] | None = None
    output_column: str = "prediction"
    many: bool = False
    reply: str | None = None
    input_format: str | None = None
    output_format: str | None = None
    encoding: str = "utf-8"
    delimiter: str | None = None
    decimal: str | None = None

    def result_column(self, name: str) -> str:
        return name if self.output_column == "prediction" else f"{self.output_column}_{name}"
