"""A model of the user's own goes with the code that it was trained with, and with no other."""

import json
import shutil
import sys
from contextlib import chdir
from hashlib import sha256
from pathlib import Path

import pytest
from dvc.repo import Repo
from ruamel.yaml import YAML

from dplib.errors import InputError
from dplib.own_code import code_of
from dplib.release.folder import verify
from dplib.stages.plan import watch
from dplib.workspace.paths import template
from dplib.workspace.sources import CALENDAR, OWN_CODE, WATCHED
from dplib.workspace.stamp import Stamp
from tests.support import stages
from tests.support.workloads import Case

MODEL = """
import torch
from mine_parts import GAIN

class Net(torch.nn.Module):
    def __init__(self, period):
        super().__init__()
        self.period, self.weigh = period, torch.nn.Linear(1, 1)

    def forward(self, batch):
        steps = (batch["positions"] - self.period).clamp(min=0)[:, None]
        yesterday = batch["values"].take_along_dim(steps, dim=2)
        return GAIN * yesterday + 0.01 * self.weigh(yesterday[..., None])[..., 0]

def build(shape):
    return Net(shape.period)
"""
CASE = Case({"workload": "mine:build"})
PARTS, EDITED = "GAIN = 1\n", "GAIN = 10\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def forget():
    """As a new process would."""
    for name in ("mine", "mine_parts"):
        sys.modules.pop(name, None)


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    forget()


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "own"
    write(folder, {"mine.py": MODEL, "mine_parts.py": PARTS})
    stages.run(stages.lay_out(folder, CASE, units=20), "train", "release")
    return folder


@pytest.fixture
def forecast(dplib, folder):
    def forecast(command="forecast", workload="mine:build", fails=False):
        forget()
        arguments = ["release/main", "data/records.csv", "-o", "../f.csv", "--workload", workload]
        return dplib(command, *arguments, cwd=folder, fails=fails)

    return forecast


def test_an_edit_is_refused_for_free_until_it_is_undone_or_retrained(folder, dplib, forecast):
    def charges():
        return dplib("budget", cwd=folder).count("training, epsilon")

    def planned():
        return json.loads(dplib("plan", "--json", cwd=folder))["experiments"]["main"]

    def edit(parts):
        forget()
        write(folder, {"mine_parts.py": parts})
        stages.prepare(folder, CASE.params())
        return stages.contents(folder / "out/plan")

    texts = {"mine": MODEL, "mine_parts": PARTS}
    hashes = {name: sha256(text.encode()).hexdigest() for name, text in texts.items()}
    assert stages.read(folder, "release/main/config.json")["code"] == hashes
    assert "code" not in stages.read(folder, "out/train/main/run.json")["config"]
    assert "--workload mine:build" in forecast(workload="mine:Net", fails=True)
    released, before = stages.contents(folder / "release"), edit(PARTS)

    after = edit(EDITED)
    changed = {name for name in after if after[name] != before[name]}
    assert changed == {"evaluate/main.json", "release/main.json"}
    for stage in ("evaluate", "release", "train"):
        with pytest.raises(InputError, match=r"mine_parts\. .* `dplib retrain main`"):
            stages.run(folder, stage)
    assert "mine_parts" in planned()["refusal"]
    for command in ("forecast", "impute"):
        assert "mine_parts has been edited" in forecast(command, fails=True)
    assert stages.contents(folder / "release") == released

    edit(PARTS)
    stages.run(folder, "train", "release")
    assert (stages.contents(folder / "release"), charges()) == (released, 1)

    edit(EDITED)
    dplib("retrain", "main", cwd=folder)
    edit(EDITED)
    stages.run(folder, "train", "release")
    assert (planned()["state"], charges()) == ("trained", 2)
    assert "Wrote" in forecast()


def test_a_training_without_hashes_is_released_and_used_as_before(folder, forecast):
    run = stages.read(folder, "out/train/main/run.json")
    del run["code"]
    write(folder, {"out/train/main/run.json": json.dumps(run), "mine_parts.py": EDITED})
    shutil.rmtree(folder / "release/main")
    stages.run(folder, "release")
    assert stages.read(folder, "release/main/config.json") == {"format_version": 1} | run["config"]
    assert verify(folder / "release/main")[0].id == run["id"]
    assert "Wrote" in forecast()


def test_dvc_sees_an_edit_and_gets_over_a_module_that_is_gone(tmp_path):
    def planned_code():
        with Repo() as repo:
            ran = {stage.addressing for stage in repo.reproduce("plan")}
        assert f"watch@{OWN_CODE}" in ran
        return "plan" in ran, stages.read(tmp_path, "out/plan/evaluate/main.json")["code"]

    write(tmp_path, {"mine.py": MODEL, "mine_parts.py": PARTS, "data/records.csv": ""})
    write(tmp_path, {"params.yaml": json.dumps(CASE.params())})
    shutil.copy(template() / "dvc.yaml", tmp_path)
    Stamp().write(tmp_path)
    stages.run(tmp_path, "plan")
    with chdir(tmp_path):
        Repo.init(no_scm=True).close()
        _, before = planned_code()
        assert planned_code() == (False, before)
        write(tmp_path, {"mine_parts.py": EDITED})
        edited = before | {"mine_parts": sha256(EDITED.encode()).hexdigest()}
        assert planned_code() == (True, edited)
        assert Path("mine_parts.py").read_text() == EDITED
        Path("mine_parts.py").unlink()
        assert planned_code() == (True, {"mine": before["mine"]})
        write(tmp_path, {"mine_parts.py": PARTS})
        assert planned_code()[1] == before


def test_a_module_outside_the_workspace_is_looked_at_in_every_run(tmp_path):
    write(tmp_path, {"lib/mine.py": "", "own/params.yaml": json.dumps(CASE.params())})
    sys.path.append(str(tmp_path / "lib"))
    stages.run(tmp_path / "own", "plan")
    with chdir(tmp_path / "own"):
        assert YAML(typ="safe").load(WATCHED) == {"watched": [OWN_CODE, CALENDAR]}
        for text in ("", EDITED):
            write(tmp_path, {"lib/mine.py": text})
            watch(OWN_CODE)
            noted = Path(f"out/watch/{OWN_CODE}.json").read_text()
            assert sha256(text.encode()).hexdigest() in noted


def test_the_hashes_follow_every_import_of_own_code_and_run_none(tmp_path):
    net = (
        "import json, torch, dplib, installed\nfrom . import near\nfrom .star import *\n"
        "def build():\n    import late.part\n    importlib.import_module('named')\n"
    )
    files = {"pack/__init__.py": "raise SystemExit", "pack/net.py": net, "late/part.py": ""}
    files |= {"pack/near.py": "from pack.net import build", "named.py": "", "unused.py": ""}
    files |= {"pack/star/__init__.py": "", "pack/star/ray.py": "", "pack/unused.py": ""}
    write(tmp_path, files | {".venv/site-packages/installed.py": ""})
    sys.path.append(str(tmp_path / ".venv/site-packages"))
    with chdir(tmp_path):
        code = code_of("pack.net:build")
        (tmp_path / "pack/net.py").write_bytes(net.replace("\n", "\r\n").encode())
        assert code_of("pack.net:build") == code
    within = ["pack", "pack.near", "pack.net", "pack.star", "pack.star.ray"]
    assert [*code] == ["late.part", "named", *within]
