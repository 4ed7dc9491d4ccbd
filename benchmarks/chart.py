"""Draws docs/performance.png from the latest results: ``python -m benchmarks.chart``."""

from __future__ import annotations

import json

from matplotlib.figure import Figure

from .harness import ARTIFACTS


def main() -> None:
    files = [*sorted(ARTIFACTS.glob("tabular-*.json")), *sorted(ARTIFACTS.glob("deep-*.json"))]
    rows = [row for file in files for row in json.loads(file.read_text())[1:]]
    figure = Figure(figsize=(8, 0.3 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [f"{row['work']}: {row['contender']}" for row in rows],
        [row["ratio"] for row in rows],
        color="#2a6fb0",
    )
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("speed as a multiple of predict_batch_udf's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ARTIFACTS.parent / "docs" / "performance.png", dpi=110)


if __name__ == "__main__":
    main()
