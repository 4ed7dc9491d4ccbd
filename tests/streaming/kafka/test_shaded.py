"""A vendor's build of the connector, in which Kafka's classes have other names."""

import shutil
import subprocess

import pytest

from tests.streaming.harness import Scale, export, request
from zoo_spark_serving.streaming.kafka.connector import installed_coordinate

POM = """<project><modelVersion>4.0.0</modelVersion>
<groupId>test</groupId><artifactId>shaded</artifactId><version>1</version>
<dependencies><dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version>
<exclusions><exclusion><groupId>org.apache.hadoop</groupId><artifactId>*</artifactId></exclusion></exclusions>
</dependency></dependencies>
<build><plugins><plugin><artifactId>maven-shade-plugin</artifactId><version>3.6.0</version>
<executions><execution><phase>package</phase><goals><goal>shade</goal></goals></execution></executions>
<configuration>
<artifactSet><includes><include>*:*kafka*</include><include>*:commons-pool2</include></includes></artifactSet>
<relocations><relocation>
<pattern>org.apache.kafka</pattern><shadedPattern>vendor.org.apache.kafka</shadedPattern>
</relocation></relocations>
</configuration></plugin></plugins></build></project>"""


@pytest.mark.deploy
@pytest.mark.skipif(not shutil.which("mvn"), reason="needs Maven")
def test_a_stream_runs_and_keeps_its_checks(kafka, start_job, tmp_path):
    (tmp_path / "pom.xml").write_text(POM.format(*installed_coordinate().split(":")))
    built = subprocess.run(["mvn", "-q", "-B", "package"], cwd=tmp_path, capture_output=True, text=True)
    assert built.returncode == 0, built.stdout[-3000:]
    requests, answers = kafka.topic("in"), kafka.topic("out")
    kafka.send(requests, [(b"good", request([1, 2])), (b"bad", b"{")])
    model, jar = export(Scale(2), tmp_path / "model.pt2"), tmp_path / "target/shaded-1.jar"
    route = {"kafka": kafka.address, "input_topic": requests, "output_topic": answers, "kafka_jars": jar}

    start_job(
        "stream", model=model, **route, checkpoint=tmp_path / "state", group_id="shaded", until_caught_up=True
    ).finish()

    got = {record.key: record.json for record in kafka.read(answers)}
    assert got[b"good"]["predictions"] == [[2, 4]] and "error" in got[b"bad"]
    assert kafka.committed("shaded") == 2
