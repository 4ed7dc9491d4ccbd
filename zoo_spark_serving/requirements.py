"""``python -m zoo_spark_serving.requirements [EXTRA ...]`` lists the dependencies, without torch and pyspark.

It runs after ``pip install --no-deps``, so it imports the standard library alone.
"""

from __future__ import annotations

import argparse
import contextlib
import re
import shlex
from collections.abc import Collection
from importlib import metadata

DISTRIBUTION = "zoo-spark-serving"
HEAVY = ("torch", "pyspark")
_OF_AN_EXTRA = re.compile(r"""(?:;| and)\s*extra == ["']([\w-]+)["']$""")


def requirements(extras: Collection[str] = ()) -> list[str]:
    lines = []
    for line in metadata.requires(DISTRIBUTION) or ():
        if extra := _OF_AN_EXTRA.search(line):
            if extra[1] in extras:
                lines.append(line[: extra.start()])
        elif re.split(r"[^\w.-]", line)[0] not in HEAVY:
            lines.append(line)
    return list(dict.fromkeys(lines))


def install_command(extra: str) -> str:
    """Returns the pip command that installs an extra.

    If torch or pyspark is absent, the command lists only the extra's own dependencies, so that pip leaves those two
    out.
    """
    with contextlib.suppress(metadata.PackageNotFoundError):
        if not all(any(metadata.distributions(name=name)) for name in HEAVY):
            base = requirements()
            added = [line for line in requirements([extra]) if line not in base]
            return shlex.join(["pip", "install", *added])
    return f"pip install '{DISTRIBUTION}[{extra}]'"


def main() -> None:
    parser = argparse.ArgumentParser(
        f"python -m {__package__}.requirements",
        description="List the dependencies for pip install -r, without torch and pyspark.",
    )
    parser.add_argument("extras", nargs="*", metavar="EXTRA", help="such as kafka or lightgbm")
    extras = {extra for given in parser.parse_args().extras for extra in given.split(",")}
    known = metadata.metadata(DISTRIBUTION).get_all("Provides-Extra") or ()
    for extra in sorted(extras - set(known)):
        parser.error(f"there is no extra {extra!r}; the choices are {', '.join(known)}")
    print(*requirements(extras), sep="\n")


if __name__ == "__main__":
    main()
