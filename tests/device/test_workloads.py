"""Every workload on a second device: train, evaluate, release, and the command that applies it."""

import sys
from contextlib import chdir
from unittest.mock import patch

import pytest

from dplib.cli import main
from dplib.evaluation import membership
from dplib.workloads.synthesis import measures, network
from tests.support import stages
from tests.support.workloads import OWN_MODEL, WORKLOADS

SHORT = {"training": {"steps": 2, "batch_size": 8}, "release": {"metrics_epsilon": 1}}
# An operation on the simulated device costs the same at any size, so these cut the passes.
ATTACK = {"robustness": {"records": 2, "steps": 1}}
SERIES = {"readings": 100, "sampled_readings": 24, "sampling_steps": 1} | ATTACK
EVALUATIONS = {
    "diffusion": SERIES,
    "own-model": SERIES,
    "synthesis": {"households": 10, "weeks": 2},
    "generation": {"records": 4, "inputs": 1},
    "classification": {"records": 8, "attack_records": 8},
}
PREDICT = ["predict", "release/main", "data/few.csv"]
FORECAST = ["forecast", "release/main", "data/few.csv"]
COMMANDS = {
    "diffusion": FORECAST,
    "own-model": [*FORECAST, "--samples", "19", "--workload", OWN_MODEL],
    "synthesis": ["synthesize", "release/main", "--units", "1"],
    "generation": ["generate", "release/main", "data/few.csv"],
    "images": ["predict", "release/main", "data/pictures"],
}


@patch.object(membership, "_MOST_PASSES", 1)
@patch.object(measures, "_FOLDS", 2)
@patch.multiple(network, _STEPS=1, CROWD=40)
def run_through(device, folder, name, keys, stages_run=("train", "evaluate", "release")):
    case, evaluation = WORKLOADS[name], {"evaluation": EVALUATIONS.get(name, ATTACK)}
    stages.lay_out(folder, case, case.params(**SHORT | evaluation | keys), units=24)
    stages.run(folder, *stages_run)
    run = stages.read(folder, "out/train/main/run.json")
    assert run["device"].partition(":")[0] == device.type
    if "release" in stages_run:
        case.write(folder / "data/few.csv", units=1)
        command = ["dplib", *COMMANDS.get(name, PREDICT), "--output", "answers.csv"]
        with chdir(folder), patch.object(sys, "argv", command), pytest.raises(SystemExit) as end:
            main()
        assert not end.value.code, end.value.code
    return run["clipping_path"]


def has_answers(folder):
    text = (folder / "answers.csv").read_text()
    return len(text.splitlines()) > 1 and ",NaN" not in text


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_is_trained_evaluated_released_and_applied(on_device, tmp_path, name):
    assert on_device(run_through, tmp_path, name, {}) == "fast"
    assert has_answers(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_is_trained_under_autocast(on_device, tmp_path, name):
    keys = {"runtime": {"autocast": True}, "training": {"steps": 1, "batch_size": 4}}
    assert on_device(run_through, tmp_path, name, keys, ["train"]) == "loop"


def tiny_gpt2(folder):
    from tests.workloads.text.models import save_model

    model = {"pretrained": save_model(folder), "max_input_tokens": 16, "max_target_tokens": 8}
    return "generation", {"model": model}


def tiny_bert(folder, **model):
    from tests.workloads.text.models import save_encoder

    model |= {"pretrained": save_encoder(folder), "max_input_tokens": 16}
    return "classification", {"model": model}


def frozen_bert(folder):
    return tiny_bert(folder, lora="none")


def tiny_chronos(folder):
    pytest.importorskip("chronos")
    from tests.support.chronos import save_bolt

    return "diffusion", {"blend": str(save_bolt(folder))}


@pytest.mark.slow
@pytest.mark.parametrize("save", [tiny_gpt2, tiny_bert, frozen_bert, tiny_chronos])
def test_so_is_one_that_builds_on_a_pretrained_model(on_device, tmp_path, save):
    assert on_device(run_through, tmp_path, *save(tmp_path / "pretrained")) == "fast"
    assert has_answers(tmp_path)
