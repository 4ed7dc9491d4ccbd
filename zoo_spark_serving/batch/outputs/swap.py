"""Changing an output's files so that a crash at any step leaves the old output or the new one to the next run.

There are two ways. Where a folder can be renamed in one step, ``replace`` puts the old output aside and renames the
new one into its place. Everywhere else, and to change only some files, ``swap`` moves files one by one, and
``_SUCCESS`` is absent for that time. Every run starts with ``recover``, which ends whatever was cut off.
"""

from __future__ import annotations

import contextlib
import functools
import json
import operator
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence

from ...core.config import take_version
from ...storage.base import publish
from ...storage.hadoop import HadoopLocation
from .base import Workspace

SWAP_VERSION = 2
SUCCESS = "_SUCCESS"
_PENDING, _RECORD, _REPLACED = "swap", "_swap.json", "replaced"

File = tuple[str, ...]
"""The names that lead from an output's folder to one of its files."""


def files_in(folder: HadoopLocation) -> list[File]:
    """The files in a folder and in its partitions, apart from ``_SUCCESS``."""
    found = folder.files(enters=lambda name: "=" in name)
    return sorted(file for file in found if not file[-1].lstrip(".").startswith(SUCCESS))


def replace(
    workspace: Workspace,
    output: HadoopLocation,
    staged: HadoopLocation,
    check_replaceable: Callable[[HadoopLocation], None],
) -> None:
    with _recovering(workspace, output):
        publish(staged, output, check_replaceable, aside=workspace.folder / _REPLACED)
    _discard_replaced(workspace)


def swap(
    workspace: Workspace, output: HadoopLocation, staged: HadoopLocation, removed: Sequence[File]
) -> None:
    """Moves the ``staged`` files in, and then deletes the ``removed`` ones. A record of both lists is written first."""
    added = files_in(staged)
    change = {"add": added, "remove": removed, "was_complete": (output / SUCCESS).exists()}
    with _recovering(workspace, output):
        (workspace.folder / _PENDING / _RECORD).create(
            json.dumps({"version": SWAP_VERSION} | change).encode()
        )
        (output / SUCCESS).delete()
        for folders in {file[:-1] for file in added}:
            _under(output, folders).make_folder()
        for file in added:
            _under(staged, file).rename(_under(output, file))
        _delete(output, removed)
        (output / SUCCESS).write(b"")
    (workspace.folder / _PENDING).delete()


def recover(workspace: Workspace, output: HadoopLocation) -> None:
    if (replaced := workspace.folder / _REPLACED).exists():
        _discard_replaced(workspace) if output.exists() else replaced.rename(output)
    elif not output.exists():
        _restore_hidden(output)
    end_swap(workspace.folder, output)


def end_swap(work_folder: HadoopLocation, output: HadoopLocation) -> None:
    """Finishes or undoes a swap that was cut off, by its record in ``work_folder``."""
    pending = work_folder / _PENDING
    if (record := pending / _RECORD).exists() and output.exists():
        change = json.loads(record.read_text())
        if (version := change.get("version")) != 1:
            take_version(change, SWAP_VERSION, str(record), "unfinished changes")
        added, removed = ([tuple(file) for file in change.get(side, ())] for side in ("add", "remove"))
        if version == 1:
            _bring_in(pending, output)
        there, is_marked = set(files_in(output)), (output / SUCCESS).exists()
        # We complete the swap if all new files are in, and either an old file is gone or _SUCCESS exists.
        # Otherwise we undo it.
        must_finish = version == 1 or (
            there.issuperset(added) and (is_marked or not there.issuperset(removed))
        )
        if surplus := there.intersection(removed if must_finish else added):
            (output / SUCCESS).delete()
            _delete(output, surplus)
        if there - surplus and (must_finish or change["was_complete"]):
            (output / SUCCESS).write(b"")
    record.delete()
    pending.delete()


@contextlib.contextmanager
def _recovering(workspace: Workspace, output: HadoopLocation) -> Iterator[None]:
    """Recovers at once after a failure, so that readers need not wait for the next run."""
    try:
        yield
    except BaseException:
        with contextlib.suppress(Exception):  # This must not hide the first error. The next run tries again.
            recover(workspace, output)
        raise


def _discard_replaced(workspace: Workspace) -> None:
    """Moves the old output into the scratch folder. If it were deleted in place, a crash could leave half of it for
    ``recover`` to put back.
    """
    if (replaced := workspace.folder / _REPLACED).exists():
        workspace.scratch.make_folder()
        replaced.rename(workspace.scratch / f"{_REPLACED}-{uuid.uuid4().hex}")


def _restore_hidden(output: HadoopLocation) -> None:
    """The release that wrote swap records of version 1 put the old output aside under a hidden name."""
    pattern = re.compile(rf"\.{re.escape(output.name[:100])}\.[0-9a-f]{{32}}")
    if (
        output.can_be_renamed
        and len(names := list(filter(pattern.fullmatch, output.beside(".").names()))) == 1
    ):
        output.beside(names[0]).rename(output)


def _bring_in(pending: HadoopLocation, output: HadoopLocation) -> None:
    """Finishes a swap of version 1. Its new files wait beside its record, perhaps on another filesystem."""
    (output / SUCCESS).delete()
    for file in files_in(pending):
        if file[-1].startswith("part-"):
            _under(output, file).delete()  # It may have been copied in part.
            _under(pending, file).copy_to(_under(output, file))
            _under(pending, file).delete()


def _delete(output: HadoopLocation, files: Iterable[File]) -> None:
    """Deletes the files with their checksums, and each partition folder that is then empty."""
    folders: set[File] = set()
    for file in files:
        _under(output, file).delete()
        if not file[-1].endswith(".crc"):
            _under(output, (*file[:-1], f".{file[-1]}.crc")).delete()
        folders.update(file[:depth] for depth in range(1, len(file)))
    for folder in sorted(folders, key=len, reverse=True):
        _under(output, folder).delete_if_empty()


def _under(folder: HadoopLocation, names: Sequence[str]) -> HadoopLocation:
    return functools.reduce(operator.truediv, names, folder)
