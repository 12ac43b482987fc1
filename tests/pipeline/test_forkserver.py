"""The stages of one `dvc repro` share their imports, and still behave as processes of their own."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from dplib.workspace.stamp import Stamp
from tasks import forkserver
from tests.manual import ROOT

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or any(Path(each).exists() for each in forkserver._GPU_DRIVERS),
    reason="stages are forked only on Linux, and without a GPU",
)

STAGE = """
import json, os, sys, time, weakref

calls = []

def main(name):
    calls.append(name)
    facts = {"pid": os.getpid(), "parent": os.getppid(), "calls": calls}
    facts["colour"] = os.environ.get("COLOUR")
    if name == "draw":
        import numpy, torch
        facts["draws"] = [torch.rand(()).item(), numpy.random.random()]
        weakref.finalize(main, os.write, 2, b"cleaned up;")
    if name == "read":
        facts["read"] = input()
    print(json.dumps(facts), flush=True)
    if name == "wait":
        time.sleep(600)
    if name == "fail":
        sys.exit(3)
"""


@pytest.fixture
def dvc(tmp_path):
    """Start a shell script in DVC's place. The stages `setup` and `release` tell how they ran."""
    (tasks := tmp_path / "tasks").mkdir()
    (tasks / "__init__.py").write_text(f"__path__.append({str(ROOT / 'tasks')!r})")
    for stage in ("setup", "release"):
        (tasks / f"{stage}.py").write_text(STAGE)
    Stamp().write(tmp_path)
    started = []

    def start(*lines):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        script = "\n".join(["export DVC_STAGE=any", *lines, "exit $?"])
        started.append(psutil.Popen(["sh", "-c", script], cwd=tmp_path, process_group=0, **pipes))
        return started[-1]

    yield start
    for process in started:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def printed_by(process):
    return [json.loads(line) for line in process.stdout]


def assert_ends(pid):
    with suppress(psutil.NoSuchProcess):
        for _ in range(200):
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return
            time.sleep(0.05)
        pytest.fail("the process lives on")


def test_stages_share_a_server_and_keep_their_own_state_streams_and_status(dvc):
    process = dvc(
        "python -m tasks setup first",
        "echo typed | python -m tasks setup read",
        "sh -c 'python -m tasks setup fail'",  # as DVC starts it
    )
    first, second, third = printed_by(process)
    assert process.wait() == 3
    assert first["parent"] == second["parent"] == third["parent"] != process.pid
    assert [each["calls"] for each in (first, second, third)] == [["first"], ["read"], ["fail"]]
    assert second["read"] == "typed"
    assert_ends(first["parent"])


def test_a_stage_with_other_variables_gets_them_and_the_server_can_be_switched_off(dvc):
    stage = "python -m tasks setup any"
    process = dvc(stage, f"COLOUR=red {stage}", f"{forkserver.SWITCH_OFF}=1 {stage}")
    plain, red, alone = printed_by(process)
    assert (plain["colour"], red["colour"], alone["parent"]) == (None, "red", process.pid)


def test_with_torch_loaded_once_stages_draw_other_numbers_and_clean_up(dvc):
    process = dvc(*["python -m tasks release draw"] * 2)
    first, second = printed_by(process)
    assert first["parent"] == second["parent"] != process.pid
    assert not set(first["draws"]) & set(second["draws"])
    assert process.stderr.read() == "cleaned up;" * 2


@pytest.mark.parametrize("victim", ["client", "server", "stage"])
def test_killing_any_part_ends_the_stage_and_fails_it(dvc, victim):
    process = dvc("python -m tasks setup wait")
    stage = json.loads(process.stdout.readline())
    pids = {"client": process.children()[0].pid, "server": stage["parent"], "stage": stage["pid"]}
    os.kill(pids[victim], signal.SIGKILL)
    assert process.wait(10) == 128 + signal.SIGKILL
    assert_ends(stage["pid"])
    assert_ends(stage["parent"])


def test_ctrl_c_interrupts_the_stage_once(dvc):
    process = dvc("trap : INT", "python -m tasks setup wait")  # DVC ignores it too
    process.stdout.readline()
    os.killpg(process.pid, signal.SIGINT)
    assert (process.wait(10), process.stderr.read()) == (130, "interrupted\n")
