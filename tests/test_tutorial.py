"""Run every command of the README and the tutorial, on an export in an awkward spelling."""

import csv
import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from dplib.params.loading import load_params
from tests.manual import ROOT, shell_lines
from tests.workspace.exports import ID, READING, german, readings

TUTORIAL = shell_lines("docs/guides/tutorial.md")
HEADER = ["Zähler-Nr.", "Datum", "Uhrzeit", 'Verbrauch "${netto}": kWh']
ROWS = readings(homes=6, days=11, step=360)


def run(lines, folder):
    done = subprocess.run(
        ["sh", "-ec", "\n".join(lines)],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    printed = (done.stdout + done.stderr).replace(str(folder), "")
    assert done.returncode == 0, printed
    return printed


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    """The folder in which the tutorial was followed, and what it printed.

    Six homes are too few for a vote, so the reader has the line `unconfirmed` to remove.
    """
    folder = tmp_path_factory.mktemp("tutorial")
    german(folder / "readings.csv", HEADER, ROWS)
    training, params = TUTORIAL.index("dvc repro"), folder / "study/params.yaml"
    printed = run(TUTORIAL[: training + 1], folder)
    assert "Not released yet" in printed
    assert not (folder / "study/release/main").exists()
    params.write_bytes(re.sub(rb"(?m)^ +unconfirmed:.*\n", b"", params.read_bytes()))
    return folder, printed + run(TUTORIAL[training:], params.parent)


def make(target, folder):
    """Run the README's line with the real Makefile, as if it had set up this environment."""
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, folder)
    (folder / ".venv/bin").mkdir(parents=True)
    for name, arguments in (("python", ""), ("dvc", "-m dvc")):
        program = folder / ".venv/bin" / name
        program.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n')
        program.chmod(0o755)
    (folder / ".venv/.ready").touch()
    [line] = [line for line in shell_lines("README.md") if line == f"make {target}"]
    return run([line], folder)


def test_the_readme_has_no_command_but_the_tutorials_the_install_and_these_two():
    install, *steps, make_run, make_test = shell_lines("README.md")
    assert install.startswith("pip install ")  # which test_install.py runs
    assert steps == [line for line in TUTORIAL if line in steps]
    assert (make_run, make_test) == ("make run", "make test")


def test_make_run_on_a_finished_workspace_trains_nothing_and_prints_the_results(followed):
    printed = make("run", followed[0] / "study")
    assert "tasks train" not in printed
    assert "release/main" in printed
    assert "out/report/index.html" in printed


def test_make_test_runs_the_tests_that_it_finds(tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_one.py").write_text("def test_one():\n    open('ran', 'w').close()\n")
    assert "1 passed" in make("test", tmp_path)
    assert (tmp_path / "ran").exists()


def test_the_tutorial_leads_from_an_export_to_a_verified_release(followed):
    folder, printed = followed
    assert not re.search(rf"\b{ID}\b|{READING}|Traceback", printed)

    statement = json.loads((folder / "study/release/main/statement.json").read_text())
    proposed = load_params(folder / "study/params.yaml").datasets["readings"]
    assert (statement["unit"], statement["population"]) == ("Zähler-Nr.", proposed.population)
    assert 2.9 < statement["epsilon"] <= 3
    assert "Do not share" not in printed
    assert printed.count("Running stage 'train@main'") == 1
    with (folder / "forecasts.csv").open(encoding="utf-8") as file:
        first_day = [row for row in csv.DictReader(file) if row["unit"] == ID]
    by_the_run = folder / "study/out/predict/main/readings.csv"
    assert by_the_run.read_bytes() == (folder / "forecasts.csv").read_bytes()
    assert (first_day[0]["time"], first_day[0]["channel"]) == ("2024-03-22 00:00:00", HEADER[3])
    _, morning, _, evening = (float(row["mean"]) for row in first_day)
    assert 0.1 < morning < evening - 0.1 < 0.6  # the home uses about 0.15, and then 0.55
