"""Installed outside the checkout, with no extra, the demo runs."""

import re
import shutil

import pytest

from tests.deploy.environments import ROOT, clean_variables, core_environment, run, uv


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


@pytest.mark.deploy
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_demo(origin, repository, tmp_path):
    python = core_environment(tmp_path / "env")
    if origin == "wheel":
        uv("build", "--wheel", repository, "--out-dir", tmp_path / "dist")
    source = next((tmp_path / "dist").glob("*.whl")) if origin == "wheel" else f"git+{repository.as_uri()}"
    uv("pip", "install", "--python", python, "--no-deps", source)
    assert list((tmp_path / "env").glob("lib/*/site-packages/zoo_spark_serving/**/Pack.java"))
    (tmp_path / "home").mkdir()

    result = run(python.with_name("zoo-spark-serving"), "demo", cwd=tmp_path / "home", env=clean_variables())

    assert result.stderr == ""
    assert float(re.search(r"Accuracy: ([\d.]+)% \(\d+ of 500\)", result.stdout)[1]) > 94
    assert "5 rows failed" in result.stdout
    assert re.search(r"Scored 100,000 of 101,000 rows .* rows/s", result.stdout)
    assert not list((tmp_path / "home").iterdir())
