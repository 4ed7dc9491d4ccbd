"""Finding the one line that matters in an exception from Spark.

An error from a worker or from the JVM reaches the driver only as the text of its stack trace. So this file has to
know errors by their words.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from ..core import errors
from ..core.errors import ISOLATE_ADVICE, MAX_MESSAGE_CHARS, ModelError, ScoringError, without_secrets
from ..core.tracebacks import wants_whole_tracebacks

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
_CURES = {
    "No space left|[Qq]uota": "Free some space there (Spark's own files go to spark.local.dir)",
    "Permission denied|AccessDenied|AccessControl|Read-only": "Give the job's user access to it",
    "FileNotFound|NoSuchFile|FILE_NOT_EXIST": "See that nothing moves or rewrites the file while the job runs",
    "Parquet|Checksum|EOFException|FOOTER|[Cc]orrupt": "Replace the damaged file or take it out of the folder",
    "": "Check the file and its store",
}
"""For the words that Java's errors have: what the user can do. The first match counts."""


def is_from_spark(error: BaseException) -> bool:
    return type(error).__module__.startswith(("pyspark", "py4j"))


def errors_from_workers(error: BaseException) -> list[ScoringError]:
    """Rebuilds those of our own errors whose tracebacks are quoted in Spark's error."""
    return [getattr(errors, name, ScoringError)(text.strip()) for name, text in _OURS.findall(str(error))]


@contextlib.contextmanager
def unwrapping_spark_errors() -> Iterator[None]:
    """Raises one line in place of Spark's error, where that has a known cause.

    Spark's error becomes the cause. It is not shown for an error of ours, whose message says all that it does.
    """
    try:
        yield
    except Exception as error:
        if not is_from_spark(error) or (short := _shortened(error)) is None:
            raise
        if errors_from_workers(error) and not wants_whole_tracebacks():
            raise short from None
        text = str(error)
        raise short from (error if without_secrets(text) == text else Exception(without_secrets(text)))


def _shortened(error: BaseException) -> Exception | None:
    text = str(error)
    if ours := errors_from_workers(error):
        return ours[-1]
    if _WORKER_DIED in text:
        return ModelError(
            f"a Python worker died, of a crash or because it was killed for its memory. {ISOLATE_ADVICE}. If no one "
            "row is the cause, raise spark.executor.memoryOverhead or lower batch_size"
        )
    messages = "\n".join(line for line in text.splitlines() if not line.startswith("\tat "))
    if "Traceback (most recent" in text or not _OF_FILES.search(messages):
        return None
    cause, file = _root_cause(text)[:MAX_MESSAGE_CHARS].rstrip("."), _FILE.search(text)
    failure = f"{file[1]}: {cause}" if file and file[1].rpartition("/")[2] not in cause else cause
    cure = next(cure for words, cure in _CURES.items() if re.search(words, messages))
    return OSError(
        f"the job could not read or write a file: {without_secrets(failure)}. {cure}, and run it again"
    )


def explain(error: BaseException) -> str | None:
    """A short message, or None for a fault in the program, whose traceback is worth seeing."""
    if isinstance(error, ScoringError | OSError):
        return str(error)
    if not is_from_spark(error):
        return None
    text = str(error)
    if short := _shortened(error):
        return str(short.args[0])
    if missing := _MISSING_MODULE.findall(text):
        return f"the Python on an executor lacks the module {missing[-1]!r}; install it there or ship it"
    return f"Spark failed: {_root_cause(text)[:MAX_MESSAGE_CHARS]} (--verbose shows the whole trace)"


def _root_cause(text: str) -> str:
    causes = _PYTHON.findall(text) if "Traceback (most recent" in text else _JAVA_CLASS.findall(text)
    return causes[-1] if causes else text.strip().partition("\n")[0]
