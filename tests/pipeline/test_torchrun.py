"""The train stage under the real torchrun: where it listens, and how it ends."""

import ipaddress
import signal
import subprocess
import sys
import time
from contextlib import chdir, suppress
from pathlib import Path

import psutil
import pytest

from dplib.stages.plan import planned
from dplib.workspace.accounts import account_of
from dplib.workspace.ledgers import open_ledger
from tests.support import stages
from tests.support.workloads import WORKLOADS

ROOT = Path(__file__).parents[2]
CASE = WORKLOADS["table"]
FAILING = """
import os, signal, sys
from dplib.errors import InputError, plain_errors
from dplib.training.distributed.process_group import as_one_command, launch
from dplib.training.distributed.process_group import torchrun_size

with plain_errors(), as_one_command() as group:
    if not torchrun_size():
        launch(2, sys.argv)
    elif sys.argv[1] == "refusal":
        raise InputError("no good")
    elif not group.is_main:
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")  # which the launcher must overrule


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_the_stage_spreads_on_loopback_and_dies_whole(tmp_path):
    training = {"steps": 20_000, "batch_size": 1}
    stages.lay_out(tmp_path, CASE, CASE.params(training=training, runtime={"processes": 2}))
    plan_file = (tmp_path / "out/plan/train/main.json").read_bytes()
    stage = psutil.Popen([sys.executable, "-m", "tasks", "train", "main"], cwd=tmp_path)
    try:
        saved = ".dplib/checkpoints/*/*.safetensors"
        wait_for(lambda: stage.poll() is not None or any(tmp_path.glob(saved)), 300)
        ranks = stage.children()
        sockets = [each for process in (stage, *ranks) for each in process.net_connections()]
    finally:
        stage.send_signal(signal.SIGKILL)
        stage.wait()
    wait_for(lambda: all(map(is_gone, ranks)), 10)

    assert len(ranks) == 2
    assert sum(each.status == psutil.CONN_LISTEN for each in sockets) >= 3
    for each in sockets:
        address = ipaddress.ip_address(each.laddr.ip)
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback
    assert not (tmp_path / "out/train/main").exists()

    stages.prepare(tmp_path, CASE.params(training=training))
    assert (tmp_path / "out/plan/train/main.json").read_bytes() == plan_file
    with chdir(tmp_path):
        [charge] = open_ledger(planned()).balance(account_of(planned(), "records")).charges
    assert charge.checkpoint


@pytest.mark.parametrize(
    ("ending", "message"),
    [("refusal", "error: no good"), ("kill", "error: process 1 of 2 was ended by SIGKILL")],
)
def test_a_failure_ends_all_with_one_line(ending, message, tmp_path):
    (tmp_path / "failing.py").write_text(FAILING)
    command = [sys.executable, "failing.py", ending]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    [line] = (done.stdout + done.stderr).splitlines()
    assert line.startswith(message)
    assert done.returncode == 1
