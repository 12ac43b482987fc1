"""A training that dies is continued under its reservation, which yields one model."""

import errno
import multiprocessing
import os
import random
import shutil
import time
from contextlib import chdir
from hashlib import sha256

import pytest
from safetensors.torch import load_file

from dplib.errors import InputError
from dplib.ledger.budget import BudgetError
from dplib.ledger.ledger import LeaseError
from dplib.release.folder import verify
from dplib.stages import train
from dplib.stages.plan import planned
from dplib.stages.trained import ExperimentContext
from dplib.training import checkpoints
from dplib.training.trainer import Trainer
from dplib.workspace.accounts import account_of
from dplib.workspace.ledgers import open_ledger
from tests.support import stages
from tests.support.workloads import WORKLOADS, every_workload

CASE = WORKLOADS["own-model"]
# Loaded once, by the process that every worker is forked from.
SLOW_IMPORTS = [
    "dplib.privacy.accountants",
    "dplib.workloads.synthesis.workload",
    "dplib.workloads.diffusion.workload",
    "dplib.workloads.classification.arrays",
    "dplib.workloads.classification.text.workload",
    "dplib.workloads.generation.workload",
    "dplib.workloads.classification.images.workload",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.gpt2.tokenization_gpt2",
]


def charges(folder):
    with chdir(folder):
        return open_ledger(planned()).balance(account_of(planned(), "records")).charges


def at_step(patch, number, act):
    """Do `act` once, just before the step of that number."""
    step, pending = Trainer.step, [act]

    def interrupted(trainer):
        if trainer.steps_taken == number and pending:
            pending.pop()()
        step(trainer)

    patch.setattr(Trainer, "step", interrupted)


def interrupt():
    raise KeyboardInterrupt


def stop_at(folder, number):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        at_step(patch, number, interrupt)
        stages.run(folder, "train")


@pytest.fixture(autouse=True)
def save_every_step(monkeypatch):
    monkeypatch.setattr(checkpoints, "_LEAST_INTERVAL", 0)
    monkeypatch.setattr(checkpoints, "_MOST_OVERHEAD", 1e9)


@every_workload
def test_kills_leave_one_charge_and_one_whole_model(case, tmp_path):
    kills = 20 if case is CASE else 5  # the code that they try is the same for all
    total = 6 * kills
    stages.lay_out(tmp_path, case, case.params(training={"steps": total, "batch_size": 4}))
    log, draw = tmp_path / "steps.log", random.Random(0)
    log.touch()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.stages", "tasks.train", *SLOW_IMPORTS])

    def start():
        worker = context.Process(target=stages.train_and_log, args=(tmp_path, log))
        worker.start()
        return worker

    for _ in range(kills):
        wanted, worker = len(log.read_text().splitlines()) + draw.randint(0, 4), start()
        while len(log.read_text().splitlines()) < wanted and worker.is_alive():
            time.sleep(0.002)
        time.sleep(draw.uniform(0, 0.05))
        worker.kill()
        worker.join()
        assert worker.exitcode in (0, -9)
    last = start()
    last.join()
    assert last.exitcode == 0
    stages.run(tmp_path, "release")

    [charge] = charges(tmp_path)
    statement, _ = verify(tmp_path / "release/main")
    trained = sha256((tmp_path / "out/train/main/model.safetensors").read_bytes()).hexdigest()
    assert (statement.id, trained) == (charge.id, charge.result)
    steps, noises, charged = zip(*map(str.split, log.read_text().splitlines()), strict=True)
    assert {*map(int, steps)} == {*range(total)}
    assert len(steps) <= total + 2 * kills  # never from the start
    assert len(steps) > total or kills < 20  # of so many, some fall within a step
    assert len(set(noises)) == len(noises)
    assert set(charged) == {"1"}
    history = load_file(tmp_path / "out/train/main/history.safetensors")["step"]
    assert (history.diff() >= 0).all()
    assert not [*(tmp_path / ".dplib/checkpoints").iterdir()]


def test_a_full_disk_loses_neither_the_checkpoint_nor_the_last_release(tmp_path, monkeypatch):
    stages.run(stages.lay_out(tmp_path, CASE), "train", "release")
    release = stages.contents(tmp_path / "release")
    stages.prepare(tmp_path, CASE.params(seed=1))

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        at_step(patch, 3, lambda: patch.setattr(os, "fsync", full))
        with pytest.raises(OSError, match="No space"):
            stages.run(tmp_path, "train")
    taken = []
    at_step(monkeypatch, 2, lambda: taken.append(2))
    stages.run(tmp_path, "train")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(OSError, match="No space"):
            stages.run(tmp_path, "release")
    assert not taken
    assert len(charges(tmp_path)) == 2
    assert stages.contents(tmp_path / "release") == release


def test_a_model_that_was_closed_but_never_stored_is_given_again_free(tmp_path, monkeypatch):
    stages.lay_out(tmp_path, CASE)
    with monkeypatch.context() as patch:
        patch.setattr(train, "store_model", lambda *_: interrupt())
        with pytest.raises(KeyboardInterrupt):
            stages.run(tmp_path, "train")
    [closed] = charges(tmp_path)
    stages.run(tmp_path, "train", "release")
    assert len(charges(tmp_path)) == 1
    assert verify(tmp_path / "release/main")[0].files["model.safetensors"] == closed.result


def test_a_leftover_checkpoint_cannot_finish_a_reservation_twice(tmp_path):
    stop_at(stages.lay_out(tmp_path, CASE), 3)
    leftover = shutil.copytree(tmp_path / ".dplib/checkpoints", tmp_path / "leftover")
    stages.run(tmp_path, "train", "release")
    shutil.copytree(leftover, tmp_path / ".dplib/checkpoints", dirs_exist_ok=True)
    stages.run(tmp_path, "train", "release")
    [charge] = charges(tmp_path)
    assert verify(tmp_path / "release/main")[0].files["model.safetensors"] == charge.result
    shutil.copytree(leftover, tmp_path / ".dplib/checkpoints", dirs_exist_ok=True)
    shutil.rmtree(tmp_path / ".dplib/models")
    with pytest.raises(InputError, match="dplib retrain main"):
        stages.run(tmp_path, "train")


def test_a_worker_that_outlives_its_replacement_gives_no_second_model(tmp_path, monkeypatch):
    stages.lay_out(tmp_path, CASE)
    at_step(monkeypatch, 3, lambda: stages.run(tmp_path, "train"))
    with pytest.raises(LeaseError):
        stages.run(tmp_path, "train")
    stages.run(tmp_path, "release")
    [charge] = charges(tmp_path)
    assert verify(tmp_path / "release/main")[0].files["model.safetensors"] == charge.result


@pytest.mark.parametrize(("change", "open"), [("data", [False]), ("settings", [True, False])])
def test_a_checkpoint_that_does_not_match_is_not_resumed_and_not_refunded(
    change, open, tmp_path, monkeypatch
):
    stop_at(stages.lay_out(tmp_path, CASE), 3)
    if change == "data":
        stages.lay_out(tmp_path, CASE, extreme=True)
    else:
        stages.prepare(tmp_path, CASE.params(seed=1))
    taken = []
    at_step(monkeypatch, 0, lambda: taken.append(0))
    stages.run(tmp_path, "train")
    assert (taken, [charge.result is None for charge in charges(tmp_path)]) == ([0], open)


def test_a_torn_checkpoint_costs_the_steps_again_and_no_budget(tmp_path, monkeypatch):
    stop_at(stages.lay_out(tmp_path, CASE), 3)
    next((tmp_path / ".dplib/checkpoints").glob("*/*")).write_bytes(b"torn")
    taken = []
    at_step(monkeypatch, 0, lambda: taken.append(0))
    stages.run(tmp_path, "train", "release")
    assert (taken, len(charges(tmp_path))) == ([0], 1)


def test_an_overspending_run_is_refused_before_it_reads_the_data(tmp_path, monkeypatch):
    params = CASE.params(privacy={"epsilon": 3, "delta": 1e-6})
    params["datasets"]["records"]["budget"] = {"epsilon": 4, "delta": 1e-5}
    stages.run(stages.lay_out(tmp_path, CASE, params), "train", "release")
    params["experiments"]["main"]["seed"] = 1
    stages.prepare(tmp_path, params)
    monkeypatch.setattr(ExperimentContext, "splits", lambda *_: pytest.fail("the data was read"))
    with pytest.raises(BudgetError, match=r"Left: epsilon 1\.0"):
        stages.run(tmp_path, "train")
    assert len(charges(tmp_path)) == 1
    verify(tmp_path / "release/main")


def test_weights_that_the_ledger_did_not_close_are_not_released(tmp_path):
    stages.run(stages.lay_out(tmp_path, CASE), "train")
    weights = tmp_path / "out/train/main/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\0")
    with pytest.raises(InputError, match="has not charged"):
        stages.run(tmp_path, "release")
    assert not (tmp_path / "release").exists()


def test_each_repeat_is_charged_once_and_the_first_is_released(tmp_path):
    stages.lay_out(tmp_path, CASE, CASE.params(repeats=3))
    with pytest.MonkeyPatch.context() as patch:
        step, trainers = Trainer.step, []

        def stop_in_the_second(trainer):
            trainers.extend([trainer] * (trainer not in trainers))
            interrupt() if (len(trainers), trainer.steps_taken) == (2, 3) else step(trainer)

        patch.setattr(Trainer, "step", stop_in_the_second)
        with pytest.raises(KeyboardInterrupt):
            stages.run(tmp_path, "train")
    finished_first = charges(tmp_path)[0]
    stages.run(tmp_path, "train", "diagnose", "evaluate", "release")

    results = [charge.result for charge in charges(tmp_path)]
    assert len(results) == len(set(results)) == 3
    released = verify(tmp_path / "release/main")[0].files["model.safetensors"]
    assert released == finished_first.result == results[0]
    assert not [*(tmp_path / ".dplib/checkpoints").iterdir()]
    metrics = stages.read(tmp_path, "out/evaluate/main/metrics.json")
    assert metrics["repeats"] == 3
    # No value of three lies further from their mean than 2 / sqrt(3) deviations.
    assert 0 < abs(metrics["rmse"] - metrics["rmse_mean"]) <= 1.1548 * metrics["rmse_sd"]


def test_repeats_that_do_not_all_fit_are_refused_before_the_first(tmp_path):
    params = CASE.params(privacy={"epsilon": 3, "delta": 1e-6}, repeats=3)
    params["datasets"]["records"]["budget"] = {"epsilon": 5, "delta": 1e-5}  # for the Renyi filter
    with pytest.raises(BudgetError, match="room for 2 of 3"):
        stages.run(stages.lay_out(tmp_path, CASE, params), "train")
    assert not charges(tmp_path)
