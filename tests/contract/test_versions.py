"""``model_version`` changes with whatever changes an answer, and with nothing else."""

import random
import subprocess
import sys
import textwrap

import joblib
import numpy as np
import pytest
import torch
from sklearn.ensemble import RandomForestRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.naive_bayes import MultinomialNB
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline

import zoo_spark_serving as zs
from tests.nets import mlp

CELL = '''
import math
import zoo_spark_serving as zs

KEY, TOKEN = "sk-abcdefghijklmnop0123456789", zs.Secret("VERSIONS_TOKEN")
RATES = {"basic": 1.5, "pro": 2.5}

def clipped(x, limit=10):
    return [min(each, limit) for each in x]

class Scaling:
    """Scales a number."""
    offset = 1

    def __init__(self, plan):
        self.plan = plan

    def __call__(self, x):
        headers = {"key": KEY, "token": TOKEN}
        try:
            rate = RATES[self.plan]
        except KeyError:
            rate = 0
        return clipped(x * rate + self.offset + math.floor(0.5))

model = Scaling("basic")
'''


def version(model, **options):
    return repr(zs.Scorer(model, **options)).partition("version='")[2].partition("'")[0]


def version_of_cell(code, file="<cell 1>"):
    exec(compile(textwrap.dedent(code), file, "exec"), names := {"__name__": "__main__"})
    found = version(names["model"])
    assert len(found) == 12
    return found


def edited(old, new):
    assert old in CELL
    return CELL.replace(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import math", "# A comment.\n\n\nimport math"),
        ("        try:", "        # A comment.\n\n        try:"),
        ("Scales a number.", "Multiplies."),
        ("    return [min", '    """Clips."""\n    return [min'),
        ("x * rate + self.offset", "\n            x * rate\n            + self.offset"),
        ("sk-abcdefghijklmnop0123456789", "sk-rotatedrotatedrotated987654"),
        ("RATES = {", "UNUSED = 7\nRATES = {"),
    ],
)
def test_what_leaves_the_version(old, new):
    assert version_of_cell(edited(old, new), "<cell 2>") == version_of_cell(CELL)


def test_what_changes_the_version():
    edits = [
        ("1.5", "1.25"), ("limit=10", "limit=11"), ("min(", "max("), ("offset = 1", "offset = 1.0"),
        ('Scaling("basic")', 'Scaling("pro")'), ("rate = 0", "rate = 1"), ("KeyError", "IndexError"),
        ("math.floor", "math.ceil"), ("x * rate", "x / rate"), ("VERSIONS_TOKEN", "ANOTHER_TOKEN"),
        ("x * rate + self.offset", "x * (rate + self.offset)"),
    ]  # fmt: skip
    versions = [version_of_cell(code) for code in (CELL, *(edited(*edit) for edit in edits))]
    assert len(set(versions)) == len(versions)


def test_random_functions_share_a_version_only_if_they_are_the_same():
    lot, versions = random.Random(23), {}

    def term(depth):
        if not depth or lot.random() < 0.2:
            return lot.choice(["x", "x[0]", "A", "B"])
        form = lot.choice(["({} + {})", "({} - {})", "max({}, {})", "({} if x else {})", "[{} for _ in {}]"])
        return form.format(term(depth - 1), term(depth - 1))

    for body in {term(3) for _ in range(150)}:
        code = "A, B = 1, 2\n{}def model(x):\n    return {}"
        found = version_of_cell(code.format("", body))
        assert found == version_of_cell(code.format("\n" * lot.randrange(9), body.replace(", ", ",\n ")))
        assert versions.setdefault(found, body) == body


def test_a_secrets_value_does_not_count(monkeypatch):
    versions = set()
    for value in ("first-value-123", "second-value-456"):
        monkeypatch.setenv("VERSIONS_TOKEN", value)
        versions.add(version_of_cell(CELL))
    assert len(versions) == 1


def test_a_docstring_counts_where_the_code_reads_it():
    code = 'def model(x):\n    """{}"""\n    return [model.__doc__] * len(x)'
    assert version_of_cell(code.format("Be brief.")) != version_of_cell(code.format("Be kind."))


def test_the_scorers_arguments_count_if_they_change_answers(tmp_path):
    spec = lambda dtype: {"x": zs.TensorSpec(dtype, (2,))}  # noqa: E731
    changing = [
        {}, {"inputs": spec("float32")}, {"inputs": spec("int64")}, {"format": "npy"}, {"format": "text"},
        {"allowed_root": tmp_path}, {"postprocess": np.negative}, {"preprocess": np.negative},
    ]  # fmt: skip
    assert len({version(np.abs, **options) for options in changing}) == len(changing)
    idle = [{}, {"batch_size": 3}, {"max_error_rate": 0.5}, {"timeout": 9}, {"on_error": "fail"}]
    assert len({version(np.abs, **options) for options in idle}) == 1
    assert version(np.abs, example=[1.0, 2.0]) == version(np.abs, example=[3.0, 4.0])


def test_one_weight_counts():
    model, before = mlp(), version(mlp())
    with torch.no_grad():
        next(model.parameters())[0, 0] += 1e-6
    assert version(model) != before == version(mlp())


@pytest.mark.parametrize("make", [KNeighborsRegressor, lambda: RandomForestRegressor(3, random_state=0)])
def test_an_estimator_keeps_its_version_when_it_is_used_or_read_from_its_file(make, tmp_path):
    rows = np.random.default_rng(0).random((40, 2))
    before = version(model := make().fit(rows, rows[:, 0]))
    model.predict(rows)
    joblib.dump(model, tmp_path / "model.joblib")
    assert version(model) == version(tmp_path / "model.joblib", trust=True) == before
    assert version(make().fit(rows, rows[:, 1])) != before


@pytest.mark.long
def test_a_text_pipeline_keeps_its_version_in_another_process(tmp_path):
    model = make_pipeline(TfidfVectorizer(stop_words=["the"]), MultinomialNB()).fit(
        ["the good", "bad"], [1, 0]
    )
    joblib.dump(model, file := tmp_path / "model.joblib")
    program = f"import zoo_spark_serving as zs; print(zs.Scorer({str(file)!r}, trust=True))"
    assert version(model) in subprocess.check_output([sys.executable, "-c", program], text=True)


def test_a_function_keeps_its_version_when_a_scorer_in_it_is_used():
    inner = zs.Scorer(np.abs)
    before = version(outer := lambda x: inner.predict(x)["prediction"].to_pylist())
    inner.predict([[1.0, -2.0]])
    assert version(outer) == before


@pytest.mark.parametrize(
    ("make", "known"),
    [
        (lambda: abs, "5cfedb6b0b74"),
        (lambda: zs.Ensemble([abs, abs]), "935365016d86"),
        (lambda: zs.Split([abs, abs], key="k"), "34b2ce94f262"),
        (lambda: zs.Shadow(abs, abs), "90001c978496"),
        (lambda: zs.PerKey({"a": abs}, key="k"), "6fc5e1a5e093"),
    ],
)
def test_an_upgrade_leaves_the_version(make, known):
    """A new version makes every keyed job score all its rows again, which CHANGELOG.md would have to say."""
    assert version(make()) == known
