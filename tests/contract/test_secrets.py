"""A ``zs.Secret`` reaches the workers and nothing else, and a plain secret is never saved."""

import functools
import pickle
import traceback
import uuid

import numpy as np
import pytest

import zoo_spark_serving as zs

pytestmark = pytest.mark.filterwarnings("ignore:.*trust=True")
OPENAI_KEY = "sk-proj-" + "a1B2c3D4" * 4


@pytest.fixture
def secret(monkeypatch):
    """A new variable each time, which workers that are running cannot have inherited."""
    monkeypatch.setenv(name := f"KEY_{uuid.uuid4().hex[:6]}", uuid.uuid4().hex)
    return zs.Secret(name)


def measuring(secret):
    return lambda x: x * len(secret.get())


def files_holding(folder, text):
    return [file.name for file in folder.rglob("*") if file.is_file() and text.encode() in file.read_bytes()]


@pytest.mark.long
@pytest.mark.parametrize("isolate", [False, True])
def test_workers_get_the_drivers_value_and_follow_it(spark, secret, monkeypatch, capsys, isolate):
    scorer, rows = zs.Scorer(measuring(secret), isolate=isolate), spark.range(1, 3).selectExpr("double(id) x")
    first = scorer.transform(rows, "x")
    first.explain("extended")
    assert [row.prediction for row in first.collect()] == [32, 64]
    assert secret.get() not in capsys.readouterr().out + repr(scorer) + repr(secret)

    monkeypatch.setenv(secret.name, "rotated-7")
    second = scorer.transform(rows, "x").collect()
    assert [row.prediction for row in second] == [9, 18]
    assert second[0].model_version == first.first().model_version


def test_a_secret_that_the_function_makes_itself_travels_too(spark, monkeypatch):
    monkeypatch.setenv("MADE_INSIDE", "four")
    scorer = zs.Scorer(lambda x: x * len(zs.Secret("MADE_INSIDE").get()), example=1.0)
    scorer.register(spark, "made_inside")
    assert spark.sql("SELECT made_inside(2d).prediction").first()[0] == 8


def test_a_saved_folder_holds_the_name_alone(secret, tmp_path, monkeypatch):
    zs.Scorer(measuring(secret), example=1.0).save(tmp_path / "model")
    assert not files_holding(tmp_path, secret.get()) and secret.get().encode() not in pickle.dumps(secret)
    monkeypatch.setenv(secret.name, "three")
    assert zs.Scorer(tmp_path / "model", trust=True).predict([2.0])["prediction"].to_pylist() == [10]


@pytest.mark.long
def test_an_error_that_quotes_the_value_is_cleaned(spark, secret, tmp_path):
    def calling(x):
        if (x < 0).any():
            raise ValueError(f"401 for https://host/?key={secret.get()}")
        return x

    rows = spark.createDataFrame([(1, 1.0), (2, -1.0)], "id long, x double")
    report = zs.Scorer(calling).run(rows, "x", path=tmp_path / "out.jsonl", progress=False)
    assert "key=<secret>" in str(report) and not files_holding(tmp_path, secret.get())
    with pytest.raises(zs.ScoringError) as caught:
        zs.Scorer(calling, on_error="fail").predict([1.0, -1.0])
    assert secret.get() not in "".join(traceback.format_exception(caught.value))


def test_a_missing_variable_fails_the_job_and_no_row(spark, secret, monkeypatch):
    scorer, rows = zs.Scorer(measuring(secret)), spark.range(2).selectExpr("double(id) x")
    scorer.predict([1.0])
    monkeypatch.delenv(secret.name)
    for job in (lambda: scorer.predict([1.0]), lambda: scorer.transform(rows, "x")):
        with pytest.raises(zs.ConfigError, match=f"set the environment variable {secret.name}"):
            job()


@pytest.mark.parametrize("given", [OPENAI_KEY, "hf_" + "aB3" * 11, "two words", "", None])
def test_a_value_in_place_of_a_name_is_refused_and_not_shown(given):
    with pytest.raises(zs.ConfigError, match="not its value") as caught:
        zs.Secret(given)
    assert not given or given not in str(caught.value)


class Client:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __call__(self, x):
        return x


def from_a_cell(code):
    exec(code.replace("KEY_TEXT", repr(OPENAI_KEY)), names := {"__name__": "__main__"})
    return names["model"]


LEAKS = {
    "a global": (lambda: from_a_cell("KEY = KEY_TEXT\ndef model(x): return x * len(KEY)"), "KEY"),
    "a default": (lambda: from_a_cell("def model(x, key=KEY_TEXT): return x"), "key"),
    "a literal": (lambda: from_a_cell("def model(x):\n  key = KEY_TEXT\n  return x * len(key)"), "key"),
    "a header": (lambda: Client(headers={"Authorization": f"Bearer {OPENAI_KEY}"}), "headers.Authorization"),
    "a password": (lambda: Client(db_password="Tr0ub4dor&3"), "db_password"),
    "ODBC": (lambda: Client(source="Server=db;Uid=etl;Pwd=Xk29fjq8LmZp41;"), "source"),
    "a URL": (lambda: Client(url="postgresql://etl:Xk29fj3Lq8@db/crm"), "url"),
    "a partial": (lambda: functools.partial(lambda x, api_key: x, api_key="9f8e7d6c5b4a39281706"), "api_key"),
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_plain_secret_is_not_saved(name, tmp_path):
    make, place = LEAKS[name]
    with pytest.raises(zs.ConfigError, match=rf"{place}'.*zs\.Secret") as caught:
        zs.Scorer(make(), example=1.0).save(tmp_path / "model")
    assert OPENAI_KEY not in str(caught.value) and not list(tmp_path.iterdir())


def test_a_secrets_value_that_was_taken_early_is_not_saved(secret, tmp_path):
    with pytest.raises(zs.ConfigError, match="'credential'"):
        zs.Scorer(np.abs, postprocess=Client(credential=secret.get()), example=1.0).save(tmp_path / "model")


def test_what_only_resembles_a_secret_is_saved(tmp_path):
    model = Client(
        vocabulary={"password": 1, "sk-learn": 2, "token": 3}, pad_token="<|endoftext|>", sort_key="customer_id",
        checksum="9f8e7d6c5b4a392817069f8e7d6c5b4a", columns=["task-abcdefghijklmnopqrstuvwxyz", "api_key"],
        url="https://user@host/path?page=12345678", password="password_column", region="ASIAPACIFICREGION001",
    )  # fmt: skip
    zs.Scorer(model, example=1.0).save(tmp_path / "model")
    assert zs.Scorer(tmp_path / "model", trust=True).predict([2.0])["prediction"].to_pylist() == [2]
