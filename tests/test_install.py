"""The built wheel, in a new environment that has neither the checkout nor the text extra."""

import os
import shlex
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from dplib.params.loading import load_params
from tests.manual import ROOT, shell_lines

NOT_BORROWED = ("dplib", "transformers", "peft", "sacrebleu", "rouge_score")
WORKSPACE = ["dvc.yaml", ".dvc/config", ".dvcignore", ".gitignore"]
WORKSPACE += ["prefect.yaml", "prefect.toml"]
IMPORT_EVERY_STAGE = """
import importlib, pkgutil, dplib, tasks
for module in pkgutil.iter_modules(tasks.__path__):
    if module.name != "__main__":
        importlib.import_module(f"tasks.{module.name}")
print(tasks.plan.__file__)
"""


def run(*command, cwd=ROOT, env=None):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def sources(*names):
    """The checkout's files of those names or in those folders, less what running leaves there."""
    paths = (path for name in names for path in (ROOT / name, *(ROOT / name).rglob("*")))
    files = (path.relative_to(ROOT) for path in paths if path.is_file())
    return {file.as_posix() for file in files if "__pycache__" not in file.parts}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder)
    [built] = folder.iterdir()
    return built


def install(folder):
    """By the README's line, for which pip builds the wheel. Returns the variables to use it."""
    venv.create(folder, symlinks=True)
    borrowed = folder / "borrowed"
    borrowed.mkdir()
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.startswith(NOT_BORROWED):
            (borrowed / package.name).symlink_to(package)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(str(borrowed))
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env["PATH"] = f"{folder / 'bin'}{os.pathsep}{env['PATH']}"
    [line] = [each for each in shell_lines("README.md") if each.startswith("pip ")]
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    run("python", "-m", *shlex.split(line), *offline, env=env)
    return env


def test_the_wheel_has_the_whole_package_and_the_recipes_and_installs_one_name(wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    copies = {name for name in packed if name.startswith("dplib/template/")}
    assert packed - copies == sources("dplib")
    assert copies > {f"dplib/template/{name}" for name in sources("recipes")}


def test_init_lays_out_a_whole_workspace_whose_stages_start(tmp_path):
    env, study = install(tmp_path / "env"), tmp_path / "study"
    assert "dplib-pipeline[text]" in run("dplib", "init", study, cwd=tmp_path, env=env)
    for name in sources(*WORKSPACE):
        assert (study / name).read_bytes() == (ROOT / name).read_bytes(), name
    assert sum(len(file.read_text().splitlines()) for file in study.rglob("*.py")) < 20
    assert "main" in load_params(study / "params.yaml").experiments
    assert not run("git", "status", "--porcelain", cwd=study)

    run("python", "-m", "dvc", "repro", "plan", cwd=study, env=env)
    assert (study / "out/plan/train/main.json").exists()
    printed = run("python", "-c", IMPORT_EVERY_STAGE, cwd=study, env=env)
    assert Path(printed.strip()).is_relative_to(tmp_path / "env")
