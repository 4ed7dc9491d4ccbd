"""Where and how a job is to be written, as the user said it."""

from __future__ import annotations

from dataclasses import dataclass

from ...core.errors import ConfigError
from ...storage.remote import without_secrets

PATH_FORMATS = ("parquet", "delta", "jsonl", "csv")


@dataclass(frozen=True)
class Target:
    path: str | None = None
    table: str | None = None
    format: str | None = None
    key: tuple[str, ...] = ()
    partition_by: tuple[str, ...] = ()
    overwrite: bool = False
    guard_formulas: bool = True
    work_folder: str | None = None
    delete_missing: bool = False
    default_format: str = "parquet"
    """For a path whose name does not tell."""

    def __post_init__(self) -> None:
        if bool(self.path) == bool(self.table):
            raise ConfigError("give one output: path= (--output) or table= (--output-table)")
        if self.path and self.format not in (None, *PATH_FORMATS):
            raise ConfigError(
                f"the format of a path must be one of {', '.join(PATH_FORMATS)}, got {self.format!r}"
            )
        for name in ("overwrite", "guard_formulas", "delete_missing"):
            if not isinstance(getattr(self, name), bool):
                raise ConfigError(f"{name} must be True or False, got {getattr(self, name)!r}")
        if self.delete_missing and not self.key:
            raise ConfigError("delete_missing needs key= (--key), which tells what is missing from the input")

    @property
    def removes_rows(self) -> bool:
        """Whether rows that are not in the input leave the output."""
        return self.overwrite or self.delete_missing

    @property
    def name(self) -> str:
        return without_secrets(self.path) if self.path else f"table {self.table}"

    def refuse_existing(self) -> None:
        if not self.overwrite:
            raise ConfigError(
                f"the output {self.name} exists; give overwrite=True (--overwrite) to replace it, "
                "or key= (--key) to add to it"
            )
