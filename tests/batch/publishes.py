"""A publish on any filesystem, with each of its operations failing in turn.

The files hold their own names in place of rows, so that no Spark job is needed.
"""

import contextlib
import itertools
import random
from unittest import mock

from zoo_spark_serving.batch.outputs.base import Target, Workspace
from zoo_spark_serving.batch.outputs.files import FileOutput
from zoo_spark_serving.batch.outputs.swap import swap
from zoo_spark_serving.storage.hadoop import HadoopLocation

OPERATIONS = ("write", "create", "rename", "delete", "delete_if_empty", "make_folder", "copy_to")
FAILURES = ("refused", "done, but the answer is lost", "killed before", "killed after")


class Killed(BaseException):
    """Stands for kill -9."""


@contextlib.contextmanager
def failing(position, how):
    """Yields a list that is empty if there were too few operations."""
    count, has_failed = itertools.count(), []

    def faulty(real):
        def call(self, *arguments, **options):
            if has_failed and how.startswith("killed"):
                raise Killed
            if next(count) != position:
                return real(self, *arguments, **options)
            if how in ("done, but the answer is lost", "killed after"):
                real(self, *arguments, **options)
            has_failed.append(self)
            raise Killed if how.startswith("killed") else OSError("refused")

        return call

    patched = {name: faulty(getattr(HadoopLocation, name)) for name in OPERATIONS}
    with mock.patch.multiple(HadoopLocation, **patched), contextlib.suppress(Killed, OSError):
        yield has_failed


def fill(folder, files):
    for file in files:
        (folder / file).write(file.encode())
    (folder / "_SUCCESS").write(b"")


def seen_in(folder):
    """The files that a reader takes, and whether they are marked as whole."""
    files = {"/".join(file) for file in folder.files(enters=lambda name: not name.startswith("."))}
    return files - {"_SUCCESS"}, "_SUCCESS" in files


def check_every_failure(spark, root, kind, seed, failures=FAILURES):
    lot = random.Random(seed)
    old, new = ({f"day={lot.randrange(3)}/part-{age}-{n}" for n in range(3)} for age in ("old", "new"))
    old = set() if kind == "first" else old
    removed = set(lot.sample(sorted(old), 2)) if kind == "merge" else old
    wanted, runs = old - removed | new, itertools.count()

    def start(folder):
        target = Target(str(folder / "out"), key=("id",) * (kind == "merge"), overwrite=kind == "overwrite")
        output = FileOutput(spark, target, "parquet", folder / "out")
        output.workspace = Workspace(folder / "work", folder / "work" / f"scratch-{next(runs)}", lambda: True)
        output.workspace.remove("scratch-")
        return output

    def publish(output):
        if kind == "merge":
            swap(
                output.workspace,
                output.location,
                output._staged,
                [tuple(each.split("/")) for each in removed],
            )
        else:
            output.publish()

    def is_cut_off(position, how):
        folder = root / f"{kind}-{next(runs)}"
        if old:
            fill(folder / "out", old)
        fill((output := start(folder))._staged, new)
        with failing(position, how) as has_failed:
            publish(output)
        files, is_marked = seen_in(folder / "out")
        assert not is_marked or files in (old, wanted), (position, how, files)

        # The next run may be killed while it recovers.
        with failing(lot.randrange(8), "killed after"):
            start(folder)._recover()
        (output := start(folder))._recover()
        files, is_marked = seen_in(folder / "out")
        assert files in (old, wanted) and is_marked == bool(files), (position, how, files)
        if files != wanted:
            output.check()
            fill(output._staged, new)
            publish(output)
            assert seen_in(folder / "out") == (wanted, True)
        assert [name for name in (folder / "work").names() if not name.startswith("scratch-")] == []
        return has_failed

    for how in failures:
        operations = next(position for position in itertools.count() if not is_cut_off(position, how))
        assert operations >= 2
