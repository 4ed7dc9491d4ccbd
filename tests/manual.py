"""Runs a page of the manual as a reader would, and holds it to the output that it shows.

The ``python`` blocks run in order, in one namespace. A ``text`` block shows what the block before it prints. A
``console`` block has a command and its output. ``py`` and ``sh`` blocks are sketches, which this does not run.
"""

import contextlib
import io
import re
import shlex
from pathlib import Path

from zoo_spark_serving.cli.main import main

ROOT = Path(__file__).resolve().parent.parent
_CHANGES_FROM_RUN_TO_RUN = (
    r"[\d.]+ s\b", r"[\d,]+ rows/s", r"\b[0-9a-f]{12}\b", r"(?<=largest PSI is ).*", r"(?<=largest deviation).*",
    r"(?<=\()\S+/(?=orders\.csv)",
)  # fmt: skip


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def outputs(page, changes=None, names=None):
    """Yields what each block shows, and what it printed. ``changes`` replaces string literals in the code."""
    names, printed = {} if names is None else names, ""
    for language, content in re.findall(r"```(\w*)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        if language == "python":
            for old, new in (changes or {}).items():
                content = content.replace(f'"{old}"', repr(new))
            with contextlib.redirect_stdout(io.StringIO()) as stdout:
                exec(content, names)
            printed = stdout.getvalue()
        elif language == "text":
            yield content, printed
        elif language == "console":
            command, _, shown = content.replace("\\\n", "").partition("\n")
            with contextlib.redirect_stdout(io.StringIO()) as stdout:
                assert main(shlex.split(command)[2:]) == 0
            yield shown, stdout.getvalue()


def check(page, changes=None, names=None):
    results = list(outputs(page, changes, names))
    assert results, "a page shows the output of its code"
    for shown, printed in results:
        assert _steady(printed) == _steady(shown), f"{page} shows:\n{shown}\nIt prints:\n{printed}"


def _steady(text):
    return re.sub("|".join(_CHANGES_FROM_RUN_TO_RUN), "...", text).strip()


@contextlib.contextmanager
def working_in(folder, spark, monkeypatch):
    """Makes relative paths start at ``folder``, also in the shared JVM, which was started elsewhere."""
    monkeypatch.chdir(folder)
    fs = spark._jvm.org.apache.hadoop.fs
    disk = fs.FileSystem.getLocal(spark._jsc.hadoopConfiguration())
    before = disk.getWorkingDirectory()
    disk.setWorkingDirectory(fs.Path(str(folder)))
    try:
        yield
    finally:
        disk.setWorkingDirectory(before)
