"""A Scorer as a stage of a Spark ML ``Pipeline``."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from pyspark.ml import Transformer
from pyspark.ml.param.shared import HasInputCol, HasInputCols, HasOutputCol
from pyspark.ml.util import (
    DefaultParamsReader,
    DefaultParamsWriter,
    MLReadable,
    MLReader,
    MLWritable,
    MLWriter,
)
from pyspark.sql import DataFrame, SparkSession

from .composition.member import opener
from .core.errors import ConfigError, TrustError
from .core.tensors import Limits
from .models.pickling.content import plain_secrets_in
from .scorer import Scorer, planner_of
from .spark.session import is_connect
from .storage.hadoop import HadoopLocation

__all__ = ["ScoringTransformer", "trusted"]

_FORMAT_VERSION = 1
_OURS = "zooSparkServing"
"""The key in Spark's metadata under which the Scorer's settings are saved."""
_HOW_TO_TRUST = "load it inside `with zs.ml.trusted():`"
_trust = ContextVar("_trust", default=False)


@contextlib.contextmanager
def trusted() -> Iterator[None]:
    """Within this block, a saved stage may load pickles. ``PipelineModel.load`` has no ``trust`` argument."""
    token = _trust.set(True)
    try:
        yield
    finally:
        _trust.reset(token)


class ScoringTransformer(Transformer, HasInputCol, HasInputCols, HasOutputCol, MLReadable, MLWritable):
    """A Spark ML stage that adds a Scorer's result columns, and is saved with its pipeline.

    Args:
        scorer: The ``zs.Scorer``.
        inputCol: The input column: an ML vector, an array or a payload.
        inputCols: Scalar columns that make one vector, in place of ``inputCol``.
        outputCol: Another name for ``prediction``.

    Saving needs the model's signature, so give a bare module an ``example``, or score with it first. If the model
    was pickled, or the Scorer has an ``allowed_root``, load the pipeline inside ``with zs.ml.trusted():``.
    """

    def __init__(
        self,
        *,
        scorer: Scorer,
        inputCol: str | None = None,
        inputCols: Sequence[str] | None = None,
        outputCol: str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(scorer, Scorer):
            raise ConfigError(
                f"scorer must be a zs.Scorer, got {type(scorer).__name__}; pass zs.Scorer(model)"
            )
        self.scorer = scorer  # It cannot be a Param, since those are saved as JSON.
        self._setDefault(inputCol="features", outputCol="prediction")
        given = {"inputCol": inputCol, "inputCols": inputCols, "outputCol": outputCol}
        self._set(**{name: value for name, value in given.items() if value is not None})

    def setInputCol(self, value: str) -> ScoringTransformer:
        return self._set(inputCol=value)

    def setInputCols(self, value: Sequence[str]) -> ScoringTransformer:
        return self._set(inputCols=value)

    def setOutputCol(self, value: str) -> ScoringTransformer:
        return self._set(outputCol=value)

    def write(self) -> MLWriter:
        return _Writer(self)

    @classmethod
    def read(cls) -> MLReader:
        return _Reader(cls)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        if self.isSet(self.inputCol) and self.isSet(self.inputCols):
            raise ConfigError("set inputCol or inputCols, not both")
        input = self.getInputCols() if self.isSet(self.inputCols) else self.getInputCol()
        lacks_default = input == "features" and not self.isSet(self.inputCol) and input not in dataset.columns
        if lacks_default and planner_of(self.scorer).setup.table:
            input = None  # A table model finds its own columns by name.
        return self.scorer.transform(dataset, input, output=self.getOutputCol())


class _Writer(MLWriter):
    """Writes Spark's ``metadata/`` folder, and beside it ``model/``, which is an ordinary saved model."""

    def __init__(self, stage: ScoringTransformer) -> None:
        super().__init__()
        self._stage = stage

    def save(self, path: str) -> None:
        """Saves the stage.

        The checks that could refuse the model run first, since Spark deletes an older copy before it writes.
        """
        scorer = self._stage.scorer
        planner_of(scorer).signature()
        # A secret in the Scorer is refused only if it would end up in the folder, which a trial save shows.
        # It also shows an endpoint's key that was given as text.
        if planner_of(scorer).setup.package.traits.costly or plain_secrets_in(scorer):
            with tempfile.TemporaryDirectory() as scratch:
                scorer.save(f"{scratch}/model")
        super().save(path)

    def saveImpl(self, path: str) -> None:
        scorer, spark = self._stage.scorer, self.sparkSession
        setup, version = planner_of(scorer).setup, planner_of(scorer).describe().version
        ours = {
            "formatVersion": _FORMAT_VERSION,
            "modelVersion": version.removesuffix(planner_of(scorer).version_suffix),
            "settings": dataclasses.asdict(setup.settings),
            "allowedRoot": setup.allowed_root,
        }
        scorer.save(_model_folder(spark, path))
        DefaultParamsWriter.saveMetadata(self._stage, path, _context(spark), {_OURS: ours})


class _Reader(MLReader):
    def __init__(self, kind: type[ScoringTransformer]) -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str) -> ScoringTransformer:
        metadata = DefaultParamsReader.loadMetadata(path, _context(self.sparkSession))
        if _OURS not in metadata:
            raise ConfigError(f"{path} holds a {metadata['class']}, not a ScoringTransformer")
        try:
            stage = self._kind(scorer=_open_scorer(_model_folder(self.sparkSession, path), metadata[_OURS]))
        except TrustError as error:
            error.how_to_trust = _HOW_TO_TRUST
            raise
        stage._resetUid(metadata["uid"])
        DefaultParamsReader.getAndSetParams(stage, metadata)
        return stage


def _open_scorer(folder: str, saved: dict[str, Any]) -> Scorer:
    if (version := saved.get("formatVersion")) != _FORMAT_VERSION:
        raise ConfigError(
            f"the stage was saved in format {version}, and this release reads {_FORMAT_VERSION}; "
            "upgrade zoo-spark-serving"
        )
    if saved["allowedRoot"] is not None and not _trust.get():
        raise ConfigError(
            f"the stage lets rows read the files under {saved['allowedRoot']}. To allow that, {_HOW_TO_TRUST}"
        )
    package = dataclasses.replace(opener(_trust.get()).open(folder), version=saved["modelVersion"])
    settings = saved["settings"] | {"limits": Limits(**saved["settings"]["limits"])}
    return Scorer(package, allowed_root=saved["allowedRoot"], **settings)


def _model_folder(spark: SparkSession, path: str) -> str:
    """Returns the path of the stage's ``model/`` folder, with its filesystem spelt out.

    Spark takes a bare path to be on the default filesystem, but a Scorer takes it to be local.
    """
    folder = f"{str(path).rstrip('/')}/model"
    if is_connect(spark):
        return folder
    return str(HadoopLocation(spark, folder).qualified()).removeprefix("file:")


def _context(spark: SparkSession) -> Any:
    """Spark 3.5 reads and writes metadata through a SparkContext."""
    return spark if is_connect(spark) else spark.sparkContext
