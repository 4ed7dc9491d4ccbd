"""Contenders that cannot share a process. Each stays alive in its own, so that they can still take turns."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .harness import ARTIFACTS


@contextlib.contextmanager
def in_own_process(
    target: str, *arguments: str, environment: Mapping[str, str] | None = None
) -> Iterator[Callable[[str], Any]]:
    """``target`` is ``module:function``, a context manager that gives functions by name. This calls them."""
    with tempfile.TemporaryDirectory() as scratch:
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, target, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ARTIFACTS.parent,
            env={**os.environ, "TMPDIR": scratch, **(environment or {})},
        )

        def answer() -> Any:
            line = process.stdout.readline()
            assert line, f"{target} {arguments} ended"
            return json.loads(line)

        def call(name: str) -> Any:
            print(name, file=process.stdin, flush=True)
            return answer()

        with process:
            answer()  # so that no other contender is timed while this one starts
            yield call


def _serve(target: str, *arguments: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the contender prints
    module, _, function = target.partition(":")
    with getattr(importlib.import_module(module), function)(*arguments) as functions:
        print("null", file=answers, flush=True)
        for line in sys.stdin:
            print(json.dumps(functions[line.strip()]()), file=answers, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
