"""Installed outside the checkout, with no extra, the demo runs."""

import re
import shutil

import pytest

from tests.deploy.environments import ROOT, clean_variables, core_environment, run, uv

pytestmark = pytest.mark.deploy


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The package's files as they are now, committed to a repository of their own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("setup.cfg", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    shutil.copytree(ROOT / "zoo_spark_serving", folder / "zoo_spark_serving")
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Snapshot"]):
        run(*git, *command)
    return folder


def installed(source, folder):
    """The Python of a new environment, once that is seen to have every file of the package."""
    python = core_environment(folder)
    uv("pip", "install", "--python", python, "--no-deps", source)
    (package,) = folder.glob("lib/*/site-packages/zoo_spark_serving")
    assert files_in(package) == files_in(ROOT / "zoo_spark_serving")
    return python


def files_in(package):
    return {path.relative_to(package) for path in package.rglob("*.*") if path.suffix != ".pyc"}


def test_an_install_from_git_scores(repository, tmp_path):
    python = installed(f"git+{repository.as_uri()}", tmp_path / "env")
    code = "import zoo_spark_serving as zs; print(zs.Scorer(lambda x: -x).predict([1.5])['prediction'][0])"
    assert run(python, "-c", code, cwd=tmp_path, env=clean_variables()).stdout == "-1.5\n"


def test_the_demo_from_a_wheel(repository, tmp_path):
    uv("build", "--wheel", repository, "--out-dir", tmp_path / "dist")
    python = installed(next((tmp_path / "dist").glob("*.whl")), tmp_path / "env")
    (tmp_path / "home").mkdir()

    result = run(python.with_name("zoo-spark-serving"), "demo", cwd=tmp_path / "home", env=clean_variables())

    assert result.stderr == ""
    assert float(re.search(r"Accuracy: ([\d.]+)% \(\d+ of 500\)", result.stdout)[1]) > 94
    assert "5 rows failed" in result.stdout
    assert re.search(r"Scored 100,000 of 101,000 rows .* rows/s", result.stdout)
    (page,) = (tmp_path / "home").iterdir()
    assert page.name == "demo-report.html" and page.as_uri() in result.stdout
    assert "docs/tutorial.md" in result.stdout.partition("What to try next")[2]
    assert "<h1>Needs attention: 1 column drifted and 1,000 rows failed.</h1>" in page.read_text("utf-8")
