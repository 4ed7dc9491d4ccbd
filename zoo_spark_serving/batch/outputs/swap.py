"""Adding files to a Parquet folder and removing others, which no filesystem does in one step.

So the change is first written down beside its new files. From then on it can be finished by any run.
"""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Sequence

from ...config import take_version
from ...storage.hadoop import HadoopLocation
from .workspace import Workspace

SWAP_VERSION = 1
_FOLDER, _RECORD, _SUCCESS = "swap", "_swap.json", "_SUCCESS"


def begin_swap(workspace: Workspace, added: HadoopLocation, removed: Sequence[Sequence[str]]) -> None:
    """``added`` is a folder of new files. Each of ``removed`` is the names that lead to an old one."""
    added.rename(pending := workspace.folder / _FOLDER)
    (pending / _RECORD).create(json.dumps({"version": SWAP_VERSION, "remove": removed}).encode())


def finish_swap(workspace: Workspace, output: HadoopLocation) -> None:
    """New files come before old ones go, so no row is ever missing. ``_SUCCESS`` is absent meanwhile."""
    pending = workspace.folder / _FOLDER
    if (record := pending / _RECORD).exists() and output.exists():
        change = json.loads(record.read_text())
        take_version(change, SWAP_VERSION, str(record), "unfinished changes")
        (output / _SUCCESS).delete()
        for *folders, name in pending.files():
            if name.startswith("part-"):
                (folder := _under(output, folders)).make_folder()
                (_under(pending, folders) / name).rename(folder / name)
        for *folders, name in change["remove"]:
            for each in (name, f".{name}.crc"):
                (_under(output, folders) / each).delete()
        (output / _SUCCESS).write(b"")
    record.delete()
    pending.delete()


def _under(folder: HadoopLocation, names: Sequence[str]) -> HadoopLocation:
    return functools.reduce(operator.truediv, names, folder)
