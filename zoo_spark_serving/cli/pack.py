"""The ``pack`` subcommand. It archives this environment for ``--archives``, using venv-pack or conda-pack."""

from __future__ import annotations

import argparse
import json
import os
import re
import shlex
import site
import sys
import sysconfig
from collections.abc import Collection, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from ..core.errors import ConfigError, did_you_mean, require, reraised
from ..requirements import DISTRIBUTION

HELP = "pack this Python environment for spark-submit --archives"
DESCRIPTION = (
    "Pack the virtual or conda environment that runs this command, so that executors get the driver's "
    "libraries. pyspark is left out, since Spark brings its own."
)
_PACKAGE = Path(__file__).parents[1]
_SPARKS_OWN = ("pyspark", "py4j")
_PART_OF_TORCH = re.compile(r"(nvidia|cuda)-.*|triton|torchvision|torchaudio")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output", type=Path, default=Path("environment.tar.gz"), help="a .tar.gz (default: %(default)s)"
    )
    parser.add_argument(
        "--without",
        action="append",
        default=[],
        metavar="PACKAGE",
        help="leave it out; may be repeated. torch takes its CUDA libraries along",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier archive")


def run(args: argparse.Namespace) -> int:
    if not args.output.name.endswith((".tar.gz", ".tgz")):
        raise ConfigError(f"--output must end in .tar.gz, got {args.output}")
    if args.output.exists() and not args.overwrite:
        raise ConfigError(f"{args.output} exists; choose another --output, or pass --overwrite")
    left_out = _files_of(_left_out_packages([name for given in args.without for name in given.split(",")]))
    packer, environment = _environment()
    environment.files = [file for file in environment.files if not _is_within(left_out, file.target)]
    environment.files += [packer.File(*pair) for pair in _own_files_from_outside()]
    for warning in _warnings():
        print(f"warning: {warning}", file=sys.stderr)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with reraised(ConfigError, f"cannot write {args.output}"):
        environment.pack(str(args.output), force=True, compress_level=1)
    os.umask(mask := os.umask(0))
    args.output.chmod(0o666 & ~mask)  # The packers let only the file's owner read it.
    print(_how_to_use(args.output))
    return 0


def _environment() -> tuple[Any, Any]:
    """Returns the module conda_pack or venv_pack, and its object that lists the environment's files."""
    if not _is_conda() and sys.prefix == sys.base_prefix:
        raise ConfigError(
            f"{sys.executable} is in no virtual or conda environment, so there is nothing to pack; "
            "make one with python -m venv, and install the job's libraries there"
        )
    packer = require("conda_pack" if _is_conda() else "venv_pack", "pack")
    with reraised(ConfigError, f"cannot pack {sys.prefix}"):
        return packer, packer.CondaEnv.from_prefix(sys.prefix) if _is_conda() else packer.Env(sys.prefix)


def _is_conda() -> bool:
    return Path(sys.prefix, "conda-meta").is_dir()


def _name(text: str) -> str:
    return re.sub(r"[-_.]+", "-", text.strip()).lower()


def _left_out_packages(without: list[str]) -> list[metadata.Distribution]:
    installed = {_name(each.metadata["Name"] or ""): each for each in metadata.distributions()}
    names = set(map(_name, without))
    for name in sorted(names - set(installed) - {"torch", *_SPARKS_OWN}):
        raise ConfigError(
            f"--without {name}: it is not installed; {did_you_mean(name, installed, 'see pip list')}"
        )
    if "torch" in names:
        names.update(filter(_PART_OF_TORCH.fullmatch, installed))
    return [each for name, each in installed.items() if name in names or name in _SPARKS_OWN]


def _files_of(distributions: Collection[metadata.Distribution]) -> set[str]:
    """The packages' paths as they are in the archive. Folders are listed too, to cover files such as ``.pyc``."""
    files = (
        os.path.relpath(file.locate(), sys.prefix) for each in distributions for file in each.files or ()
    )
    return {file.removesuffix(f"{os.sep}__init__.py") for file in files}


def _is_within(places: set[str], path: str) -> bool:
    return bool(path) and (path in places or _is_within(places, os.path.dirname(path)))


def _own_files_from_outside() -> Iterator[tuple[str, str]]:
    """This package's files and their paths in the archive, if ``pip install -e`` left them in a checkout."""
    packages = Path(sysconfig.get_path("purelib"))
    if not (packages / _PACKAGE.name).is_dir():
        for file in filter(Path.is_file, sorted(_PACKAGE.rglob("*"))):
            yield str(file), os.path.relpath(packages / file.relative_to(_PACKAGE.parent), sys.prefix)


def _warnings() -> Iterator[str]:
    for each in metadata.distributions():
        origin = json.loads(each.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable") and _name(each.metadata["Name"]) != DISTRIBUTION:
            yield f"{each.metadata['Name']} is an editable install, so its code is not packed"
    if not _is_conda() and sys.base_prefix in site.PREFIXES:
        yield f"this environment also uses the packages of {sys.base_prefix}, which are not packed"


def _how_to_use(archive: Path) -> str:
    interpreter = Path(sys.executable).resolve()
    lines = [
        f"Wrote {archive} ({archive.stat().st_size / 1e6:,.0f} MB). Submit with:",
        f"  PYSPARK_DRIVER_PYTHON={shlex.quote(sys.executable)} PYSPARK_PYTHON=./environment/bin/python \\",
        f"  spark-submit --archives {shlex.quote(f'{archive}#environment')} ...",
        "In cluster deploy mode, leave out PYSPARK_DRIVER_PYTHON.",
    ]
    if not _is_conda():
        lines.append(f"A virtual environment holds no Python: each node needs {interpreter}.")
    return "\n".join(lines)
