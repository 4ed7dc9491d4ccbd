"""Checks a device's answers against the CPU's, then times it. Exits with 1 if a check fails."""

from __future__ import annotations

import argparse
import importlib.util
import os
import shutil
import sys
import traceback

import torch

from . import answers, on_spark, speed, tasks


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N, or cpu to try this program itself")
    parser.add_argument("--images", type=int, help="how many JPEGs to time; 0 leaves the timing out")
    options = parser.parse_args()
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.exit(
            1, f"torch {torch.__version__} finds no GPU. `--device cpu` runs the same steps without one.\n"
        )
    name = "the CPU" if options.device == "cpu" else torch.cuda.get_device_name(options.device)
    print(f"torch {torch.__version__} on {name}", flush=True)
    passed = [_passes(check, options.device) for check in (*answers.CHECKS, *tasks.CHECKS)]
    if options.images != 0:
        speed.measure(options.device, options.images)
        if _has_spark():
            on_spark.measure(options.device, options.images)
        else:
            print("skipped  the timing on Spark: it needs pyspark, Java and sentence-transformers")
    return 0 if all(passed) else 1


def _has_spark() -> bool:
    has_java = bool(shutil.which("java") or os.environ.get("JAVA_HOME"))
    return has_java and all(map(importlib.util.find_spec, ("pyspark", "sentence_transformers")))


def _passes(check: answers.Check, device: str) -> bool:
    title = check.__name__.replace("_", " ")
    try:
        check(device)
    except answers.Skipped as reason:
        print(f"skipped  {title}: {reason}", flush=True)
    except Exception:
        print(f"FAILED   {title}\n{traceback.format_exc()}", flush=True)
        return False
    else:
        print(f"ok       {title}", flush=True)
    return True


if __name__ == "__main__":
    sys.exit(main())
