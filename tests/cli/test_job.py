from pathlib import Path

import pytest

from zoo_spark_serving.cli.main import build_parser
from zoo_spark_serving.cli.model_options import scorer_options
from zoo_spark_serving.cli.options import load_job
from zoo_spark_serving.cli.score import ScoreOptions
from zoo_spark_serving.core.errors import ConfigError
from zoo_spark_serving.core.tensors import Limits, TensorSpec

CONF = Path(__file__).parents[2] / "conf"
BASE = "model: net.pt2\ninput: in.csv\noutput: s3a://bucket/out\n"


@pytest.fixture
def job(tmp_path):
    def load(text, *flags):
        (tmp_path / "job.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_job(
            build_parser().parse_args(["score", str(tmp_path / "job.yaml"), *flags]), ScoreOptions
        )

    return load


def test_flags_win_and_settings_add_up(job):
    text = BASE + "overwrite: true\nbatch_size: 8\nspark: {a: true, b: 1}"
    found = job(text, "--no-overwrite", "--spark", "b=x=y", "--column", "ids=a,mask=b")
    assert (found.overwrite, found.batch_size) == (False, 8)
    assert found.spark == {"a": "true", "b": "x=y"}
    assert found.column == {"ids": "a", "mask": "b"}


def test_paths_start_at_the_job_file_unless_they_are_flags(job, tmp_path):
    found = job(BASE)
    assert (found.model, found.input) == (str(tmp_path / "net.pt2"), str(tmp_path / "in.csv"))
    assert found.output == "s3a://bucket/out"
    assert job(BASE, "--model", "other.onnx").model == "other.onnx"
    assert job(BASE.replace("net.pt2", "hf://owner/name")).model == "hf://owner/name"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_job_file_saved_on_windows(job, encoding):
    assert job((BASE + "keep: [näme]").replace("\n", "\r\n").encode(encoding)).keep == ["näme"]


@pytest.mark.parametrize(
    ("line", "flags", "expected"),
    [
        ("timeout: 2.5\nisolate: true", [], {"timeout": 2.5, "isolate": True}),
        ("isolate: auto", ["--timeout", "3"], {"timeout": 3, "isolate": "auto"}),
        ("isolate: false", ["--isolate"], {"isolate": True}),
        ("isolate: true", ["--isolate", "false"], {"isolate": False}),
    ],
)
def test_timeout_and_isolate(job, line, flags, expected):
    assert scorer_options(job(BASE + line, *flags)) == {"trust": False, **expected}


def test_scorer_options(job):
    text = BASE + "inputs: {x: {dtype: float32, shape: [null, 3]}}\nlimits: {max_nesting: 4}\n"
    options = scorer_options(job(text, "--example", "[1e-5, 2]", "--max-error-rate", "0.1"))
    assert options == {
        "inputs": {"x": TensorSpec("float32", (None, 3))},
        "limits": Limits(max_nesting=4),
        "example": [1e-5, 2],
        "max_error_rate": 0.1,
        "trust": False,
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("batchsize: 4", "unknown key 'batchsize'; did you mean 'batch_size'"),
        ("limits: {max_element: 4}", "did you mean 'max_elements'"),
        ("inputs: {x: {dtype: int64, shap: [1]}}", "did you mean 'shape'"),
        ("postprocess: [Softmax, topk]", "postprocess: .*did you mean 'TopK'"),
        ("version: 2", "has version 2"),
        ("input: again.csv", "line 4: .*'input' is given twice"),
        ("batch_size: 0", "batch_size: expected a positive whole number, got 0"),
        ("batch_size: true", "batch_size: expected a positive whole number, got True"),
        ("max_error_rate: 5%", "max_error_rate: expected a number, got '5%'"),
        ("output_column: 1.10", "output_column: expected text, got 1.1"),
        ("7: x", "unknown key 7"),
        ("inputs: {x: {shape: [1]}}", "inputs.x needs the argument 'dtype'"),
        ("overwrite: 'no'", "expected true or false"),
        ("isolate: always", "isolate: expected true, false or auto"),
        ("timeout: 5s", "timeout: expected a number, got '5s'"),
        ("timeout: 0", "timeout must be a number of seconds above 0"),
        ("on_error: skip", "expected one of record, fail"),
        ("encoding: klingon", "expected a text encoding"),
    ],
)
def test_mistakes_are_named(job, line, message):
    with pytest.raises(ConfigError, match=message):
        scorer_options(job(BASE + line))


def test_a_missing_option_names_flag_and_key(job):
    with pytest.raises(ConfigError, match="give --model, or 'model:'"):
        job("input: i\noutput: o")


@pytest.mark.parametrize(
    "line", ["spark: [hunter2]", "spark: {key: 'hunter2", "spark: {key: *hunter2}", "spark: {key: !hunter2 }"]
)
def test_a_mistake_does_not_show_a_password(job, line):
    with pytest.raises(ConfigError) as caught:
        job(BASE + line)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("path", sorted(CONF.glob("score*.yaml")), ids=lambda path: path.name)
def test_the_example_jobs_are_valid(job, path):
    found = job(path.read_bytes())
    assert found.model
    assert scorer_options(found)["trust"] is False
