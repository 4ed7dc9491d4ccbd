"""Looking for a table's log on a store that fails, or that does not let the job look."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from py4j.protocol import Py4JJavaError

from zoo_spark_serving.core.errors import ConfigError
from zoo_spark_serving.spark.session import spark_settings
from zoo_spark_serving.spark.table_folders import read_parquet
from zoo_spark_serving.storage.hadoop import HadoopLocation

DENIED = "java.nio.file.AccessDeniedException"
STATUS = """
public class Answer extends java.io.IOException {
    public int status;
    public int getStatusCode() { return status; }
}"""


@pytest.fixture
def table(tmp_path):
    (tmp_path / "table/day=1").mkdir(parents=True)
    pq.write_table(pa.table({"x": [1, 2]}), tmp_path / "table/day=1/a.parquet")
    return tmp_path / "table"


@pytest.fixture
def fail(spark, monkeypatch):
    """Makes the store throw a real Java exception for the paths that end in a given way."""

    def failing(thrown, *endings):
        if isinstance(thrown, str):
            thrown = getattr(spark._jvm, thrown)("Access denied: 404, or a TimeoutException")
        exists = HadoopLocation.exists

        def look(location):
            if str(location).endswith(endings):
                raise Py4JJavaError("the store failed", thrown)
            return exists(location)

        monkeypatch.setattr(HadoopLocation, "exists", look)

    return failing


@pytest.mark.parametrize("thrown", ["java.io.IOException", "java.lang.IllegalStateException"])
@pytest.mark.parametrize("inside", ["", "day=1"])
def test_an_error_that_says_nothing_about_the_log_fails_the_job(spark, table, fail, thrown, inside):
    fail(thrown, "table/_delta_log")
    with pytest.raises(Py4JJavaError, match=thrown):
        read_parquet(spark, str(table / inside))


@pytest.mark.parametrize(
    "thrown", ["java.io.FileNotFoundException", DENIED, "org.apache.hadoop.security.AccessControlException"]
)
def test_a_log_that_is_missing_or_above_what_the_job_may_read_is_no_error(spark, table, fail, thrown):
    fail(thrown, "table/_delta_log", "table")
    assert read_parquet(spark, str(table / "day=1")).count() == 2


def test_a_log_that_is_there_but_may_not_be_opened_fails_the_job(spark, table, fail):
    (table / "_delta_log").mkdir()
    fail(DENIED, "table/_delta_log")
    with pytest.raises(Py4JJavaError, match=DENIED):
        read_parquet(spark, str(table))


def test_a_connectors_own_class_is_judged_by_its_status(spark, table, fail):
    compiler = spark._jvm.org.codehaus.janino.SimpleCompiler()
    compiler.cook(STATUS)
    answer = compiler.getClassLoader().loadClass("Answer").newInstance()
    fail(spark._jvm.java.io.IOException("Error accessing the object", answer), "table/_delta_log")
    answer.getClass().getField("status").setInt(answer, 403)
    assert read_parquet(spark, str(table)).count() == 2
    answer.getClass().getField("status").setInt(answer, 503)
    with pytest.raises(Py4JJavaError, match="Error accessing"):
        read_parquet(spark, str(table))


def test_a_table_in_the_root_of_a_bucket_is_found(spark, table):
    (table / "_delta_log").mkdir()
    links = {f"fs.viewfs.mounttable.bucket.link./{each.name}": each.as_uri() for each in table.iterdir()}
    with spark_settings(spark, links), pytest.raises(ConfigError, match="is a table of format delta"):
        read_parquet(spark, "viewfs://bucket/day=1")
