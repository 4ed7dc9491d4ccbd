"""Seeded inputs and models. The Parquet files are written once."""

from __future__ import annotations

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from .harness import ARTIFACTS

FILES = 4

Maker = Callable[[int, np.random.Generator], Any]


def parquet(name: str, rows: int, make: Maker, files: int = FILES) -> str:
    """A folder with the columns ``id`` and ``x``, or those of a dict that ``make`` gives."""
    folder = ARTIFACTS / (f"{name}-{rows}" + f"-in-{files}" * (files != FILES))
    if not (folder / "_SUCCESS").exists():
        folder.mkdir(parents=True, exist_ok=True)
        files = max(files, rows // 150_000)
        for number, ids in enumerate(np.array_split(np.arange(rows), files)):
            made = make(len(ids), np.random.default_rng(number))
            table = pa.table({"id": ids, **(made if isinstance(made, dict) else {"x": made})})
            pq.write_table(table, folder / f"part-{number:03}.parquet", use_dictionary=False)
        (folder / "_SUCCESS").touch()
    return str(folder)


def mlp(*sizes: int) -> Any:
    import torch

    torch.manual_seed(0)
    first, hidden, last = sizes
    return torch.nn.Sequential(
        torch.nn.Linear(first, hidden), torch.nn.ReLU(), torch.nn.Linear(hidden, last)
    ).eval()


def floats(width: int) -> Maker:
    def make(rows: int, random: np.random.Generator) -> pa.Array:
        values = random.standard_normal(rows * width, np.float32)
        return pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32) * width, values)

    return make


def scalars(names: list[str]) -> Maker:
    return lambda rows, random: {name: random.standard_normal(rows) for name in names}


def payloads(format: str, spoilt: bool = False) -> Maker:
    """128 floats a row. If ``spoilt``, one row in a hundred is in turn cut short, too short or null."""
    import zoo_spark_serving as zs

    def encode(row: np.ndarray) -> Any:
        if format == "zoo-json":  # each float32 in its shortest form
            return orjson.dumps({"instances": [{"x": row}]}, option=orjson.OPT_SERIALIZE_NUMPY).decode()
        return zs.encode({"x": row}, format)

    def make(rows: int, random: np.random.Generator) -> pa.Array:
        matrix = random.standard_normal((rows, 128), np.float32)
        values = [encode(row) for row in matrix]
        for turn, row in enumerate(range(0, rows, 100) if spoilt else ()):
            values[row] = (values[row][:-41], encode(matrix[row, :100]), None)[turn % 3]
        return pa.array(values)

    return make


def jpegs(rows: int, random: np.random.Generator) -> list[bytes]:
    """Crops of about 500 x 375 from scikit-learn's two photographs."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    photos, files = load_sample_images().images, []
    for row in range(rows):
        top, left, file = random.integers(50), random.integers(100), io.BytesIO()
        crop = photos[row % 2][top : top + 375, left : left + random.integers(460, 540)]
        Image.fromarray(crop).save(file, "JPEG", quality=90)
        files.append(file.getvalue())
    return files


def crops_of(folder: str) -> Maker:
    """JPEGs of 500 x 375, each showing a part of one of the photographs in a folder."""
    from PIL import Image

    photos = [Image.open(path).convert("RGB") for path in sorted(Path(folder).glob("*.jpg"))]

    def crop(random: np.random.Generator) -> bytes:
        photo, file = photos[random.integers(len(photos))], io.BytesIO()
        width = min(photo.width, photo.height * 4 / 3) * random.uniform(0.6, 1)
        left, top = random.uniform(0, photo.width - width), random.uniform(0, photo.height - width * 0.75)
        photo.resize((500, 375), box=(left, top, left + width, top + width * 0.75)).save(
            file, "JPEG", quality=90
        )
        return file.getvalue()

    return lambda rows, random: [crop(random) for _ in range(rows)]


def texts(rows: int, random: np.random.Generator) -> list[str]:
    """Runs of English from scikit-learn's data set descriptions, of log-normal length (median 20 words)."""
    import sklearn.datasets

    folder = Path(sklearn.datasets.__file__).parent / "descr"
    words = [
        word for file in sorted(folder.glob("*.rst")) for word in file.read_text().split() if word.isalpha()
    ]
    lengths = np.clip(random.lognormal(3, 0.7, rows).astype(int), 1, 180)
    starts = random.integers(len(words) - 180, size=rows)
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]
