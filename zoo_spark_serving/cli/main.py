"""Parses the command line, runs a subcommand, and prints its failure as one line.

The subcommands import Spark and torch only when they run, which keeps ``--help`` quick.
"""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence

from .. import __version__
from ..core.tracebacks import WHOLE_TRACEBACKS
from ..spark.failures import explain
from . import compare, demo, dev_broker, inspect, pack, score, stream
from .process import explain_a_crash

PROGRAM = "zoo-spark-serving"
COMMANDS = {
    "demo": demo,
    "score": score,
    "compare": compare,
    "stream": stream,
    "inspect": inspect,
    "pack": pack,
    "dev-broker": dev_broker,
}
"""Each module has a ``HELP`` line, ``add_arguments`` and ``run``, and may have a longer ``DESCRIPTION``."""


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=PROGRAM, description="Run a model on Spark tables and streams.")
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        description = getattr(module, "DESCRIPTION", module.HELP)
        # An abbreviation that works today would break when a later version adds a flag.
        command = subparsers.add_parser(name, help=module.HELP, description=description, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
        command.add_argument("--verbose", action="store_true", help="show Spark's log and whole tracebacks")
    return parser


def _parsed(argv: Sequence[str] | None) -> argparse.Namespace:
    """argparse would quote the value of an unknown flag, and that may be a key, as after ``--api-key``."""
    parser = build_parser()
    args, unknown = parser.parse_known_args(argv)
    if flags := [each.partition("=")[0] for each in unknown if each.startswith("--")]:
        advice = ". A key goes in an environment variable, whose name is given as --api-key-env"
        parser.error(f"unrecognized arguments: {' '.join(flags)}{advice * ('--api-key' in flags)}")
    if unknown:
        parser.error(
            f"unrecognized arguments: {len(unknown)} without a flag; a value with spaces needs quotes"
        )
    return args


def main(argv: Sequence[str] | None = None) -> int:
    args = _parsed(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Summaries quote rows, which the terminal's encoding may lack characters for.
        sys.stdout.reconfigure(errors="backslashreplace")
    if argv is None:  # Otherwise another program has called this function, and owns the process.
        explain_a_crash(PROGRAM)
        if args.verbose:
            os.environ[WHOLE_TRACEBACKS] = "1"
    try:
        return args.run(args)
    except KeyboardInterrupt:
        print(f"{PROGRAM}: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        message = None if args.verbose else explain(error)
        if message is None:
            raise
        from ..core.secret import masked

        print(f"{PROGRAM}: error: {masked(message)}", file=sys.stderr)
        return 1
