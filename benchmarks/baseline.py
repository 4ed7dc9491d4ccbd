"""The peer: Spark's ``predict_batch_udf``, written and tuned as its documentation advises."""

from __future__ import annotations

import inspect
import io
from collections.abc import Callable
from typing import Any

import numpy as np

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def baseline_udf(
    spark: Any, model: Any, batch_size: int, shape: Any = None, make_decoder: Any = None, columns: int = 1
) -> Any:
    """The weights are broadcast, and loaded once per worker. ``make_decoder()`` turns a batch into arrays."""
    import torch
    from pyspark.ml.functions import predict_batch_udf
    from pyspark.sql.types import ArrayType, FloatType

    file = io.BytesIO()
    torch.save(model, file)
    weights = spark.sparkContext.broadcast(file.getvalue())

    def make_predict() -> Callable[[np.ndarray], np.ndarray]:
        loaded = torch.load(io.BytesIO(weights.value), weights_only=False)
        decode = make_decoder() if make_decoder else lambda batch: [batch]

        def predict(*batches: np.ndarray) -> np.ndarray:
            batch = batches[0] if columns == 1 else np.stack(batches, axis=1)
            with torch.inference_mode():
                return loaded(*map(torch.from_numpy, decode(batch))).numpy()

        # Spark counts the parameters.
        named = [inspect.Parameter(f"x{at}", inspect.Parameter.POSITIONAL_ONLY) for at in range(columns)]
        predict.__signature__ = inspect.Signature(named)
        return predict

    shapes = shape and [list(shape)]
    return predict_batch_udf(
        make_predict, return_type=ArrayType(FloatType()), batch_size=batch_size, input_tensor_shapes=shapes
    )


def scored_by(udf: Any, spark: Any, path: str) -> Any:
    return spark.read.parquet(path).select("id", udf("x").alias("prediction"))


def image_decoder() -> Any:
    """The model's own preprocessing, as one would write it with Pillow."""
    from PIL import Image

    mean, std = np.float32(MEAN), np.float32(STD)

    def one(data: bytes) -> np.ndarray:
        image = Image.open(io.BytesIO(data)).convert("RGB")
        width, height = (side * 256 // min(image.size) for side in image.size)
        left, top = (width - 224) // 2, (height - 224) // 2
        image = image.resize((width, height), Image.Resampling.BICUBIC).crop(
            (left, top, left + 224, top + 224)
        )
        return ((np.asarray(image, np.float32) / 255 - mean) / std).transpose(2, 0, 1)

    return lambda batch: [np.stack([one(data) for data in batch])]


def zoo_json_decoder() -> Callable[[np.ndarray], list[np.ndarray]]:
    import orjson

    return lambda batch: [np.array([orjson.loads(text)["instances"][0]["x"] for text in batch], np.float32)]


def zoo_arrow_decoder() -> Callable[[np.ndarray], list[np.ndarray]]:
    import pyarrow as pa
    import pybase64

    def one(text: str) -> np.ndarray:
        batch = pa.ipc.open_stream(pybase64.b64decode(text)).read_next_batch()
        return batch.column(0).field("data").values.to_numpy()

    return lambda batch: [np.stack([one(text) for text in batch])]
