"""The ``score`` and ``compare`` commands read a table, or files on any filesystem that Spark reads.

The format comes from the files' names, from a Delta folder's log, or from ``--input-format``. Text may be ``.gz``
or ``.bz2``. A folder is read with its subfolders. The report names the files that were left out: hidden ones, empty
ones, and those of another format or layout. A file of just the given name wins over a pattern. Give the folder
where names hold a colon.

Folders:
    A ``name=value`` folder gives a column, and its value is never changed. For Parquet without ``--key``, the
    column is a number or a date if every folder spells its value as Spark would. Otherwise it is text.

CSV and JSON:
    Byte-order marks, CRLF, empty lines, pretty-printed JSON and arrays of records are read as they are. The
    delimiter is found from the header. Title rows and repeated headers are left out and counted, but a row of
    totals is scored. A broken line is one row, whose error has its file, line and text. One task parses each file,
    apart from large ``.jsonl`` files, so use many files or Parquet for a large input.

    Numbers may be spelt ``1,5``, ``1.234,5`` or ``1 234.5``. A cell such as ``1,125`` fits both marks, so the job
    asks for ``--decimal`` unless the file's other cells settle it. Between commas, a point is a decimal mark.

    For a table model, a column is read as the model's type, so ``01067`` stays a postcode. Where the model does not
    say, ``--example`` settles it. Cells such as ``NA`` are missing values, unless the model knows one as a
    category. JSON records are rows, unless they lack all of the model's columns, or ``--many``, ``--reply`` or
    ``--format`` is given.

    A prompt gets each value as the file spells it. A row fails if one of its values is null, or all are empty. For
    whole files, the template may use ``{content}`` and ``{path}``.

Kept values:
    For CSV output, and for CSV input with ``--key``, every cell stays the text that it was. Otherwise each column
    gets the narrowest type that changes no value. A JSON key must have the same type every night. A record that is
    too broken to have a key is named in the report, and counts against ``--max-error-rate``.

Patterns of columns:
    ``--column 'pixel_*'`` takes the file's order. Where files disagree, names that differ only in a number go by
    that number, and other names must be listed.

Choosing rows:
    In a text file, ``--where`` takes a column for a number where it stands beside one, and for text where it must
    equal a quoted value. Names are case-sensitive there. A row that the condition cannot judge is written with its
    error.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..core.errors import ConfigError
from ..reports.run import LeftOut
from .selection import Wanted

EXAMPLES = 3
"""The report names this many of the files or rows that were left out for one reason."""


@dataclass(frozen=True)
class InputJob:
    """The command's flags that concern its input. ``cli/score.py`` describes each."""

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
    """The input has no rows, or none for which ``--where`` holds. A job with a key catches this."""

    def __init__(self, message: str = "the input has no rows", left_out: tuple[LeftOut, ...] = ()) -> None:
        named = (
            f"; {each.unit} left out ({each.reason}): {each.count:,}, such as {each.examples[0]}"
            for each in left_out
        )
        super().__init__(message + "".join(named))
        self.left_out = left_out
