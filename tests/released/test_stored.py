"""What users stored with a release opens whole, with the same answers and the same ``model_version``."""

import sys
from pathlib import Path

import pytest

import zoo_spark_serving as zs
from tests.released import uses

MODELS = sorted({path.name for path in Path(__file__).parent.glob("*/models/*")})

# These have no stored version. Theirs is a digest that is worked out when they are opened, and may change.
WITHOUT_A_STORED_VERSION = ("net.onnx", "composed.yaml", "composed", "requests")


def approximately(value):
    if isinstance(value, dict):
        return {key: approximately(part) for key, part in value.items()}
    if isinstance(value, list):
        return [approximately(part) for part in value]
    return pytest.approx(value, rel=1e-4, abs=1e-6) if isinstance(value, float) else value


def has_the_same_python(release):
    return release.read("answers")["python"] == f"{sys.version_info.major}.{sys.version_info.minor}"


def assert_same(name, got, expected):
    if name in WITHOUT_A_STORED_VERSION:
        got, expected = ([{**row, "model_version": None} for row in rows] for rows in (got, expected))
    assert got == approximately(expected)


@pytest.mark.parametrize("name", MODELS)
def test_models(release, name):
    stored = release.read("answers")["models"].get(name)
    if stored is None:
        pytest.skip("this kind of model came with a later release")
    if stored["trust"] and not has_the_same_python(release):
        with pytest.raises(zs.ConfigError, match="was pickled by Python"):
            uses.model_answers(release.root, name, trust=True)
    else:
        got, expected = uses.model_answers(release.root, name, stored["trust"]), stored["rows"]
        if (
            name == "two-inputs" and got[1]["error"]
        ):  # Its second row has names that match nothing: see CHANGELOG.md.
            expected = [expected[0], expected[1] | {"prediction": None, "error": "input"}, *expected[2:]]
        assert_same(name, got, expected)


@pytest.mark.long
def test_a_pipeline(release, spark):
    got = uses.pipeline_answers(spark, release.root)
    assert_same("pipeline", got, release.read("answers")["pipeline"])


@pytest.mark.long
def test_job_files(release, spark):
    for name, expected in release.read("answers")["jobs"].items():
        assert_same(name, uses.job_answers(release.root, name), expected)


@pytest.mark.long
@pytest.mark.parametrize("name", ["fixed", "follow"])
def test_a_stream_replays_its_last_batch_and_goes_on(release, spark, name):
    assert_same(name, uses.run_stream(release.root, name), release.read("answers")["streams"][name])


@pytest.mark.long
def test_a_redis_stream_goes_on_from_its_offset(release, spark, redis_server):
    stored = release.read("answers")["streams"]["redis"]
    got = uses.run_redis_stream(spark, release.root, redis_server, stored["entries"])
    assert got == approximately(stored["results"])
