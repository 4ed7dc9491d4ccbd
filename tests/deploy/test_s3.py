"""Reading and publishing on a real S3 server, MinIO, which Spark reaches through Hadoop's real S3A connector."""

import json
import shutil
import socket
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.deploy.servers import SPARK_HOME, free_port, running, spark_variables, wait_until
from zoo_spark_serving.streaming.kafka.connector import fetch_jars

pytestmark = pytest.mark.slow
USER, PASSWORD = "scorer", "correct-horse-7731"

JOB = """
import json, sys
from pyarrow import fs
from pyspark.sql import SparkSession
import zoo_spark_serving as zs

settings, user, password, address = json.loads(sys.argv[1]), *sys.argv[2:]
store = fs.S3FileSystem(access_key=user, secret_key=password, endpoint_override=address, scheme="http",
                        region="us-east-1", allow_bucket_creation=True)
spark = SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()
scorer = zs.Scorer(lambda x: x[:, 0] * 2 + x[:, 1], inputs={"x": zs.TensorSpec("float32", (2,))})
rows = [(1, [1.0, 2.0], "a b/=%41"), (2, None, None), (3, [3.0], "007"), (4, [5.0, 1.0], "007")]
table = spark.createDataFrame(rows, "id long, x array<float>, name string")

def outcome(bucket):
    store.create_dir(bucket)
    table.write.parquet(path := f"s3a://{bucket}/the table", partitionBy=["name"])
    for name, content in (("_hidden.parquet", b"not Parquet"), ("zero.parquet", b"")):
        with store.open_output_stream(f"{bucket}/the table/name=007/{name}") as file:
            file.write(content)
    scored = scorer.score_parquet(spark, path, "x")
    scored.explain("extended")
    return [(row.name, row.prediction) for row in scored.orderBy("id").collect()]

print(json.dumps({bucket: outcome(bucket) for bucket in ("own-keys", "other-provider")}))
"""


@pytest.fixture
def minio(tmp_path):
    if shutil.which("minio") is None:
        pytest.skip("minio is not installed")
    port, log = free_port(), tmp_path / "minio.log"
    variables = spark_variables(
        sys.executable,
        MINIO_ROOT_USER=USER,
        MINIO_ROOT_PASSWORD=PASSWORD,
        MINIO_UPDATE="off",
        MINIO_BROWSER="off",
    )
    command = [
        shutil.which("minio"),
        "server",
        "--address",
        f"127.0.0.1:{port}",
        "--certs-dir",
        tmp_path / "certs",
    ]

    def listens():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with running([*command, tmp_path / "data"], log, variables) as process:
        wait_until(listens, process, log)
        yield f"127.0.0.1:{port}"


def run_job(folder, address, *arguments, **s3a):
    hadoop = next(SPARK_HOME.glob("jars/hadoop-client-api-*")).stem.rpartition("-")[2]
    s3a = {"endpoint": f"http://{address}", "endpoint.region": "us-east-1", "path.style.access": "true"} | s3a
    settings = {f"spark.hadoop.fs.s3a.{name}": value for name, value in s3a.items()} | {
        "spark.ui.enabled": "false",
        "spark.sql.shuffle.partitions": "2",
        "spark.driver.extraClassPath": ":".join(
            map(str, fetch_jars(f"org.apache.hadoop:hadoop-aws:{hadoop}"))
        ),
        "spark.driver.extraJavaOptions": f"-Daws.accessKeyId={USER} -Daws.secretAccessKey={PASSWORD}",
    }
    done = subprocess.run(
        [sys.executable, *arguments, json.dumps(settings), USER, PASSWORD, address],
        env=spark_variables(sys.executable, AWS_EC2_METADATA_DISABLED="true", PYTHONPATH=ROOT),
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert PASSWORD not in done.stdout + done.stderr
    return done.stdout


def test_parquet_on_s3_is_scored_with_each_buckets_own_settings(minio, tmp_path):
    provider = "software.amazon.awssdk.auth.credentials.SystemPropertyCredentialsProvider"
    s3a = {"access.key": USER, "secret.key": "right for no bucket", "bucket.own-keys.secret.key": PASSWORD}
    s3a["bucket.other-provider.aws.credentials.provider"] = provider
    printed = run_job(tmp_path, minio, "-c", JOB, **s3a)
    expected = [["a b/=%41", 4], [None, None], ["007", None], ["007", 11]]
    assert json.loads(printed.splitlines()[-1]) == {"own-keys": expected, "other-provider": expected}


@pytest.mark.timeout(1200)
def test_no_output_on_s3_is_ever_half_there(minio, tmp_path):
    keys = {"access.key": USER, "secret.key": PASSWORD}
    assert run_job(tmp_path, minio, "-m", "tests.deploy.s3_publishing", **keys).splitlines()[-1] == "checked"
