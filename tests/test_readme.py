"""The README's examples run as they are written, and the docs' links lead somewhere."""

import json
import re
import shlex
from pathlib import Path

import pytest

from zoo_spark_serving.cli.main import main

ROOT = Path(__file__).resolve().parent.parent


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readme(spark, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in blocks("README.md", "python"):
        exec(code, names)
    printed = capsys.readouterr().out
    assert all(shown in printed for shown in blocks("README.md", "text"))

    names["df"].write.parquet(str(tmp_path / "rows.parquet"))
    (command,) = re.findall(r"zoo-spark-serving (score .*)", "".join(blocks("README.md", "sh")))
    # The shared JVM has another working directory.
    words = [str(tmp_path / word) if word.endswith(".parquet") else word for word in shlex.split(command)]
    assert main(words) == 0, capsys.readouterr().err
    scored = spark.read.parquet(str(tmp_path / "scored.parquet"))
    assert {row.id: row.error is None for row in scored.collect()} == {1: True, 2: False, 3: False}


def test_the_scoring_page(spark):
    names = {"spark": spark}
    exec(blocks("docs/scoring.md", "python")[0], names)
    assert len(names["good"].prediction) == 1


def test_the_isolation_page():
    exec(blocks("docs/isolation.md", "python")[0], names := {})
    assert len(names["scored"]) == 4


def test_the_events_page_and_a_source_and_sink_of_ones_own(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(blocks("docs/events.md", "python")[0], names := {})
    exec(blocks("docs/streaming.md", "python")[-1], names)
    bodies = spark.createDataFrame([("k", json.dumps(names["events"][0]))], "id string, body string")
    bodies.write.saveAsTable("documented_events", path=str(tmp_path / "table"))
    route = names["TableSource"]("documented_events"), names["JsonSink"](tmp_path / "out")
    options = names["options"] | {"keep": "user.country", "checkpoint": tmp_path / "own"}
    names["serve"](names["scorer"], *route, **options).awaitTermination()
    spark.sql("DROP TABLE documented_events")
    written = spark.read.json(str(tmp_path / "out")).select("id", "country", "prediction")
    assert written.collect() == [("k", "DE", 43.5)]


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings]
