import json
import subprocess
import sys

import numpy as np
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.feature import VectorAssembler

import zoo_spark_serving as zs
from tests.nets import assert_close, mlp, plain
from zoo_spark_serving.scorer import planner_of

ROWS = np.random.default_rng(0).standard_normal((5, 4)).tolist()

IN_A_NEW_PROCESS = """
import json, sys
from pyspark.ml import PipelineModel
from pyspark.sql import SparkSession

spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false").getOrCreate()
df = spark.createDataFrame(json.loads(sys.argv[2]), list("abcd")).coalesce(1)
print(json.dumps(PipelineModel.load(sys.argv[1]).transform(df).drop("features").collect()))
"""


@pytest.fixture
def df(spark):
    return spark.createDataFrame(ROWS, list("abcd"))


@pytest.mark.deploy
def test_a_saved_pipeline_answers_the_same_in_a_new_process(df, tmp_path):
    model = mlp()
    stage = zs.ml.ScoringTransformer(scorer=zs.Scorer(model), inputCol="features", outputCol="scores")
    fitted = Pipeline(stages=[VectorAssembler(inputCols=list("abcd"), outputCol="features"), stage]).fit(df)
    before = fitted.transform(df).drop("features").collect()
    assert_close([row.scores for row in before], [plain(model, row) for row in ROWS])
    fitted.save(str(tmp_path / "my pipeline"))

    command = [sys.executable, "-c", IN_A_NEW_PROCESS, str(tmp_path / "my pipeline"), json.dumps(ROWS)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-2000:]
    after = json.loads(done.stdout.splitlines()[-1])
    assert_close([row[4] for row in after], [row.scores for row in before])
    assert [row[5:] for row in after] == [[None, row.scores_model_version] for row in before]
    (metadata,) = tmp_path.glob("my pipeline/stages/1_*/metadata/part-*")
    assert metadata.stat().st_size < 1000 and not list(tmp_path.rglob("*.pkl"))


@pytest.mark.long
def test_a_stage_keeps_its_settings_and_pickles_need_trust(df, tmp_path):
    limits, path = zs.Limits(max_nesting=3), str(tmp_path / "pipeline")
    scorer = zs.Scorer(lambda x: x.sum(1), example=ROWS[0], batch_size=2, on_error="fail", limits=limits)
    stage = zs.ml.ScoringTransformer(scorer=scorer, inputCols=list("abcd"))
    with pytest.warns(UserWarning, match="trust"):
        PipelineModel([stage]).save(path)
    with pytest.raises(zs.ConfigError, match=r"with zs\.ml\.trusted\(\)"):
        PipelineModel.load(path)
    with zs.ml.trusted():
        (loaded,) = PipelineModel.load(path).stages
    assert (loaded.uid, planner_of(loaded.scorer).setup.settings) == (
        stage.uid,
        planner_of(scorer).setup.settings,
    )
    rows = loaded.transform(df, {loaded.outputCol: "total"}).collect()
    assert_close([row.total for row in rows], np.sum(ROWS, 1))


def test_overwriting_and_what_a_saved_stage_may_not_do(spark, tmp_path):
    def save(**options):
        zs.ml.ScoringTransformer(scorer=zs.Scorer(mlp(), **options)).write().overwrite().save(
            str(tmp_path / "s")
        )

    save(allowed_root=tmp_path, inputs={"x": zs.TensorSpec("float32", (4,))})
    with pytest.raises(zs.ConfigError, match="example="):
        save()
    with pytest.raises(zs.ConfigError, match="lets rows read the files under"):
        zs.ml.ScoringTransformer.load(str(tmp_path / "s"))

    (metadata,) = tmp_path.glob("s/metadata/part-*")
    metadata.write_text(metadata.read_text().replace('"formatVersion":1', '"formatVersion":2'))
    metadata.with_name(f".{metadata.name}.crc").unlink()
    with pytest.raises(zs.ConfigError, match=r"format 2.*upgrade"):
        zs.ml.ScoringTransformer.load(str(tmp_path / "s"))


@pytest.mark.long
def test_bad_arguments(df):
    with pytest.raises(zs.ConfigError, match=r"pass zs\.Scorer\(model\)"):
        zs.ml.ScoringTransformer(scorer=mlp())
    with pytest.raises(zs.ConfigError, match="not both"):
        zs.ml.ScoringTransformer(scorer=zs.Scorer(mlp()), inputCol="a", inputCols=["a"]).transform(df)
