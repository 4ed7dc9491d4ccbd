"""The examples of the README, the manual and the docstrings run as they are written, and links lead somewhere."""

import contextlib
import doctest
import inspect
import json
import re
import runpy
import textwrap

import numpy as np
import pandas as pd
import pytest
from pyspark.sql import functions as F
from sklearn.linear_model import LinearRegression

import zoo_spark_serving as zs
from tests.endpoints.standin import StandIn, completion, prompt_in
from tests.manual import ROOT, blocks, check, working_in

# The Kafka guide runs beside the broker's other tests, and the page on operating a stream has no code.
GUIDES = [page for page in sorted(ROOT.glob("docs/guides/*.md")) if page.stem not in ("kafka", "operations")]
PAGES = [ROOT / "README.md", ROOT / "docs/install.md", ROOT / "docs/tutorial.md", *GUIDES]


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_prints_what_it_shows(page, spark, tmp_path, monkeypatch):
    with working_in(tmp_path, spark, monkeypatch), contextlib.closing(StandIn()) as llm:
        llm.fault = sorting_tickets
        check(page, {"http://localhost:8080/v1": llm.url})


def sorting_tickets(body):
    ticket = prompt_in(body).partition("?")[2]
    label = "billing" if "refund" in ticket else "bug" if "Crash" in ticket else "other"
    return completion(json.dumps({"answer": label}))


@pytest.mark.long
def test_the_readmes_nightly_job_over_three_nights(spark, tmp_path):
    (job,) = re.findall(r"^.*\.run\(.*", blocks("README.md", "py")[0], re.MULTILINE)
    lot = np.random.default_rng(3)

    def draw(ids):
        return pd.DataFrame({"age": lot.integers(18, 90, len(ids)), "spend": lot.random(len(ids))}, ids)

    customers = draw(range(2000))
    names = {"zs": zs, "spark": spark, "pipeline": LinearRegression().fit(customers, lot.random(2000))}

    def night():
        spark.createDataFrame(customers.reset_index(names="id")).createOrReplaceTempView("customers")
        exec(job, names)
        scores = spark.table("scores").orderBy("id").select("id", "prediction").toPandas()
        assert list(scores.id) == list(customers.index)
        np.testing.assert_allclose(scores.prediction, names["pipeline"].predict(customers), rtol=1e-12)
        return [getattr(names["report"], count) for count in ("rows", "new", "changed", "deleted")]

    spark.sql(f"CREATE DATABASE nightly LOCATION '{tmp_path}/db'")
    try:
        spark.catalog.setCurrentDatabase("nightly")
        assert night() == [2000, 2000, 0, 0]
        for newcomers in (range(2000, 2030), range(2030, 2060)):
            customers.iloc[::100, 1] += 0.5
            changed, leavers = len(customers.iloc[::100]), customers.index[1:6]
            customers = pd.concat([customers.drop(leavers), draw(newcomers)])
            assert night() == [30 + changed, 30, changed, 5]
    finally:
        spark.catalog.setCurrentDatabase("default")
        spark.catalog.dropTempView("customers")
        spark.sql("DROP DATABASE nightly CASCADE")


def public_calls():
    methods = [each for name, each in vars(zs.Scorer).items() if not name.startswith("_")]
    streaming = [getattr(zs.streaming, name) for name in zs.streaming.__all__]
    everything = [*(getattr(zs, name) for name in zs.__all__), *methods, *streaming, zs.ml.ScoringTransformer]
    left_out = (zs.Report, zs.streaming.Messages, zs.streaming.Output)  # users get these, or subclass them
    is_error = lambda each: isinstance(each, type) and issubclass(each, Exception)  # noqa: E731
    return [each for each in everything if callable(each) and each not in left_out and not is_error(each)]


@pytest.mark.parametrize("call", public_calls(), ids=lambda call: call.__qualname__)
def test_help_names_every_argument(call):
    names = set(inspect.signature(call).parameters) - {"self"}
    assert names <= set(re.findall(r"\w+", call.__doc__))


def test_the_scorers_own_example():
    (example,) = doctest.DocTestFinder(recurse=False).find(zs.Scorer, globs={"Scorer": zs.Scorer})
    assert tuple(doctest.DocTestRunner().run(example)) == (0, 2)


def test_the_reference_is_up_to_date():
    pages = runpy.run_path(str(ROOT / "docs/make_reference.py"))["pages"]()
    assert pages == {page.name: page.read_text() for page in ROOT.glob("docs/reference/*.md")}, (
        "run make docs"
    )


@pytest.mark.parametrize("words", ["API key", "forecast", "registry alias"])
def test_the_manuals_first_page_has_what_newcomers_search_for(words):
    assert words in (ROOT / "docs/index.md").read_text()


def example_in(documented):
    return textwrap.dedent(re.search(r"::\n\n((?:    .*\n*)+)", inspect.getdoc(documented))[1])


@pytest.mark.long
def test_a_source_and_a_sink_of_ones_own(spark, tmp_path):
    names = {"F": F, **{name: getattr(zs.streaming, name) for name in zs.streaming.__all__}}
    for base in zs.streaming.Source, zs.streaming.Sink:
        exec(example_in(base), names)
    event = {"amount": 12.5, "user": {"age": 31, "country": "DE"}}
    bodies = spark.createDataFrame([("k", json.dumps(event))], "id string, body string")
    bodies.write.saveAsTable("documented_events", path=str(tmp_path / "table"))
    route = names["TableSource"]("documented_events"), names["JsonSink"](tmp_path / "out")
    options = {"fields": ["amount", "user.age"], "keep": "user.country", "until_caught_up": True}
    scorer = zs.Scorer(lambda x: x.sum(axis=1), example=[1.0, 1.0])
    zs.streaming.serve(scorer, *route, checkpoint=tmp_path / "own", **options).awaitTermination()
    spark.sql("DROP TABLE documented_events")
    written = spark.read.json(str(tmp_path / "out")).select("id", "country", "prediction")
    assert written.collect() == [("k", "DE", 43.5)]


@pytest.mark.parametrize("page", [ROOT / "README.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links(page):
    """``make docs`` checks those of the manual."""
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings]
