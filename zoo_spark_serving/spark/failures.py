"""Finding the one line that matters in an exception from Spark.

An error from a worker or from the JVM reaches the driver only as the text of its stack trace. So this file has to
know errors by their words.
"""

from __future__ import annotations

import re

from ..core import errors
from ..core.errors import ISOLATE_ADVICE, MAX_MESSAGE_CHARS, ScoringError

_OURS = re.compile(r"\bzoo_spark_serving\.[\w.]*\.(\w+Error): (.+)$", re.MULTILINE)
_MISSING_MODULE = re.compile(r"^\s*ModuleNotFoundError: No module named '([^'.]+)", re.MULTILINE)
_WORKER_DIED = "Python worker exited unexpectedly"
_PYTHON = re.compile(r"^\s*((?:[a-z_][\w.]*\.)?[A-Z]\w*(?:Error|Exception): .+)$", re.MULTILINE)
_JAVA_CLASS = re.compile(r"^(?:: |Caused by: )(?:[a-z]\w*\.)+(\w+(?:: .+)?)$", re.MULTILINE)
_OF_FILES = re.compile(
    r"\b(java\.io\.(IO|FileNotFound|EOF)Exception|java\.nio\.file\.\w+|hadoop\.fs\.[\w.]+(Exception|Error)"
    r"|ParquetDecodingException|FAILED_READ_FILE|CANNOT_READ_FILE_FOOTER|is not a Parquet file)"
)
_FILE = re.compile(
    r"\b(?:reading file|footer for file:?|writing rows to|path=) ?([a-z][a-z0-9]*:/[^\s;]+?)\.?(?:[\s;]|$)"
)


def is_from_spark(error: BaseException) -> bool:
    return type(error).__module__.startswith(("pyspark", "py4j"))


def errors_from_workers(error: BaseException) -> list[ScoringError]:
    """Rebuilds those of our own errors whose tracebacks are quoted in Spark's error."""
    return [getattr(errors, name, ScoringError)(text.strip()) for name, text in _OURS.findall(str(error))]


def file_failure(error: BaseException) -> str | None:
    """The file and the cause, where Spark failed on a full disk, a damaged file or a store that refused."""
    text = str(error)
    if not is_from_spark(error) or _WORKER_DIED in text or "Traceback (most recent" in text:
        return None
    if not _OF_FILES.search("\n".join(line for line in text.splitlines() if not line.startswith("\tat "))):
        return None
    cause, file = _root_cause(text)[:MAX_MESSAGE_CHARS], _FILE.search(text)
    return f"{file[1]}: {cause}" if file and file[1].rpartition("/")[2] not in cause else cause


def explain(error: BaseException) -> str | None:
    """A short message, or None for a fault in the program, whose traceback is worth seeing."""
    if isinstance(error, ScoringError | OSError):
        return str(error)
    if not is_from_spark(error):
        return None
    text = str(error)
    if ours := errors_from_workers(error):
        return str(ours[-1].args[0])
    if _WORKER_DIED in text:
        return f"a Python worker died, perhaps of one row. {ISOLATE_ADVICE} (--verbose shows the whole trace)"
    if missing := _MISSING_MODULE.findall(text):
        return f"the Python on an executor lacks the module {missing[-1]!r}; install it there or ship it"
    return f"Spark failed: {_root_cause(text)[:MAX_MESSAGE_CHARS]} (--verbose shows the whole trace)"


def _root_cause(text: str) -> str:
    causes = _PYTHON.findall(text) if "Traceback (most recent" in text else _JAVA_CLASS.findall(text)
    return causes[-1] if causes else text.strip().partition("\n")[0]
