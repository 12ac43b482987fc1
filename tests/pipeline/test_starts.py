"""What a training starts from: paid scaling, calibrated bounds, a paired key, a release."""

import json
import shutil

import numpy as np
import polars as pl
import pytest
import torch
from safetensors.torch import load_file

from dplib import InputError
from dplib.params.loading import Params
from dplib.privacy.statement import PUBLIC_START
from dplib.training.trainer import Trainer
from dplib.workloads.diffusion import workload
from dplib.workloads.diffusion.paper import STATISTIC
from tests.support import stages
from tests.support.workloads import METERS, PAPER, PAPER_MODEL, Case, meter_rows, write_csv

PUBLIC = Case(PAPER, {key: METERS[key] for key in METERS if key != "budget"} | {"public": True})
PRIVATE = Case(PAPER)
ALL = ("train", "diagnose", "evaluate", "release")


@pytest.fixture(scope="module", autouse=True)
def few_simulated_homes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workload, "_HOMES", 40)
        yield


def released(folder, case):
    stages.run(stages.lay_out(folder, case), *ALL)
    return folder / "release" / "main"


@pytest.fixture(scope="module")
def public(tmp_path_factory):
    return released(tmp_path_factory.mktemp("public"), PUBLIC)


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    return released(tmp_path_factory.mktemp("private"), PRIVATE)


@pytest.fixture
def steps(monkeypatch):
    """For each step that is noised: the weights before it, its rows, and its noise."""
    seen, step = [], Trainer.step

    def watched(trainer):
        if trainer.mechanism.noise_multiplier:
            noise = torch.zeros(4, dtype=torch.float64)
            trainer.stream.child(trainer.steps_taken).child("noise").add_noise(noise, 1.0)
            weights = {k: v.clone() for k, v in trainer.optimizer.weights.items()}
            seen.append({"weights": weights, "noise": noise})
        step(trainer)

    def rows(records, chosen, draws, rows=workload.WindowRecords.rows):
        batch, units = rows(records, chosen, draws)
        if seen:
            seen[-1].setdefault("rows", batch | {"units": units})
        return batch, units

    monkeypatch.setattr(Trainer, "step", watched)
    monkeypatch.setattr(workload.WindowRecords, "rows", rows)
    return seen


def test_paid_scaling_is_in_the_statement_and_the_release_verifies(private, dplib):
    statement = stages.read(private, "statement.json")
    training, scaling = statement["mechanisms"]
    assert (training["statistic"], scaling["statistic"]) == (None, STATISTIC)
    assert [scaling[key] for key in ("sample_rate", "steps", "clip_norm")] == [1, 1, 1]
    assert STATISTIC in " ".join((private / "README.md").read_text().split())
    assert PUBLIC_START not in statement["not_covered"]
    dplib("verify", private)


def test_the_same_readings_give_other_scaling_and_the_same_limits(public, private):
    """The scaling is noised, and the limits come from simulated homes."""
    one, other = (load_file(each / "model.safetensors") for each in (public, private))
    assert any(not one[key].equal(other[key]) for key in ("scaler.mean", "scaler.deviation"))
    limits = [each[key] for each in (one, other) for key in each if key.endswith("limits")]
    assert len(limits) == 6
    assert all(each.equal(limits[0]) for each in limits)
    assert (limits[0][1:] < 0.5).all()  # three steps cannot have reached the default of 1


@pytest.mark.parametrize(("command", "rows"), [("forecast --horizon 6h", 12), ("impute", 2)])
def test_a_release_of_the_papers_model_forecasts_and_fills(private, dplib, tmp_path, command, rows):
    readings = (row for n, row in enumerate(meter_rows(2, days=3)) if n % 72 != 40)
    write_csv(tmp_path / "in.csv", readings)
    dplib(*command.split(), private, tmp_path / "in.csv", "--output", tmp_path / "out.csv")
    low, middle, high = pl.read_csv(tmp_path / "out.csv")["q05", "q50", "q95"].to_numpy().T
    assert len(low) == rows
    assert np.all((low >= 0) & (low <= middle) & (middle <= high) & (high <= 2 + 5 * 1))


def test_paired_arms_share_start_rows_and_noise_and_repeats_do_not(tmp_path, steps, dplib):
    params = PUBLIC.params(paired=True, repeats=2)
    params["experiments"]["vanilla"] = {"extends": "main", "model": {"adaln": "vanilla"}}
    stages.lay_out(tmp_path, PUBLIC, params)
    for name in params["experiments"]:
        stages.run(tmp_path, "train", name=name)
    assert len(steps) == 12
    for number, (bounded, vanilla) in enumerate(zip(steps[:6], steps[6:], strict=True)):
        for key in ("rows", "noise", *["weights"] * (number % 3 == 0)):
            torch.testing.assert_close(bounded[key], vanilla[key], rtol=0, atol=0)
    assert len({float(each["noise"][0]) for each in steps}) == 6

    stages.run(tmp_path, *ALL[1:])
    assert not [*tmp_path.glob("release/**/*.*")]
    spent = json.loads(dplib("budget", "--json", cwd=tmp_path))["datasets"]["records"]["spent"]
    assert (spent["runs"], spent["non_private_runs"]) == (0, 4)


def test_arms_that_are_not_paired_have_noise_of_their_own(tmp_path, steps):
    params = PUBLIC.params(model=PAPER_MODEL | {"adaln": "vanilla"})
    # The same seed. With all settings the same, it would get the first one's model.
    params["experiments"]["again"] = {"extends": "main", "training": {"learning_rate": 0.0123}}
    stages.lay_out(tmp_path, PUBLIC, params)
    for name in params["experiments"]:
        stages.run(tmp_path, "train", name=name)
    assert len({float(each["noise"][0]) for each in steps}) == 6


def test_pairing_is_refused_on_private_data():
    with pytest.raises(ValueError, match="protects nobody"):
        Params.model_validate(PRIVATE.params(paired=True))


def test_a_training_starts_from_a_public_release_and_says_so(public, tmp_path, steps, dplib):
    release = released(tmp_path, Case(PAPER | {"init_from": str(public), "seed": 1}))
    start, end = (load_file(each / "model.safetensors") for each in (public, release))
    assert all(weight.equal(start[name]) for name, weight in steps[0]["weights"].items())
    assert all(end[name].equal(start[name]) for name in start if name.endswith("limits"))
    assert not end["denoiser.from_tokens.weight"].equal(start["denoiser.from_tokens.weight"])
    assert PUBLIC_START in stages.read(release, "statement.json")["not_covered"]
    dplib("verify", release)


@pytest.mark.parametrize(
    ("start", "model", "reason"),
    [
        ("private", PAPER_MODEL, "not trained on public data"),
        ("public", PAPER_MODEL | {"heads": 2}, "has another `model`"),
    ],
)
def test_a_private_or_unlike_start_is_refused(request, tmp_path, start, model, reason):
    release = request.getfixturevalue(start)
    stages.lay_out(tmp_path, PRIVATE, PRIVATE.params(init_from=str(release), model=model))
    with pytest.raises(InputError, match=reason):
        stages.run(tmp_path, "train")


@pytest.mark.parametrize("name", ["records", "renamed"])
def test_a_start_is_refused_once_its_data_has_a_budget(tmp_path, name):
    shutil.copytree(released(tmp_path, PUBLIC), tmp_path / "start")
    params = PRIVATE.params(init_from="start", dataset=name)
    stages.prepare(tmp_path, params | {"datasets": {name: METERS}})
    with pytest.raises(InputError, match="now has a budget"):
        stages.run(tmp_path, "train")


def test_a_release_is_refused_once_the_data_of_its_start_has_a_budget(tmp_path):
    shutil.copytree(released(tmp_path, PUBLIC), tmp_path / "start")
    stages.run(stages.prepare(tmp_path, PUBLIC.params(init_from="start")), "train")
    stages.prepare(tmp_path, PRIVATE.params(init_from="start"))
    with pytest.raises(InputError, match="now has a budget"):
        stages.run(tmp_path, "release")
    stages.run(stages.prepare(tmp_path, PUBLIC.params(init_from="start")), "release")
    assert PUBLIC_START in stages.read(tmp_path / "release/main", "statement.json")["not_covered"]


def test_a_private_training_is_never_stated_to_be_of_public_data(tmp_path, dplib):
    release = released(tmp_path, PRIVATE)
    with pytest.raises(InputError, match="dplib raise-budget records"):
        stages.run(stages.prepare(tmp_path, PUBLIC.params()), "release")
    dplib("raise-budget", "records", cwd=tmp_path)
    stages.run(tmp_path, "release")
    assert not stages.read(release, "statement.json")["public_data"]


def test_simulated_clients_cannot_pay_for_scaling(tmp_path):
    dataset = {key: PUBLIC.dataset[key] for key in PUBLIC.dataset if key != "unit"}
    case = Case(PAPER, dataset, lambda path: write_csv(path, meter_rows(1, days=60)))
    stages.lay_out(tmp_path, case, case.params(federated={"clients": 20}))
    with pytest.raises(InputError, match="cannot pay for statistics"):
        stages.run(tmp_path, "train")


def test_a_statement_that_omits_a_paid_statistic_fails_verification(private, tmp_path, dplib):
    release = shutil.copytree(private, tmp_path / "release")
    statement = stages.read(release, "statement.json")
    del statement["mechanisms"][1]
    (release / "statement.json").write_text(json.dumps(statement))
    assert "no mechanism paid" in dplib("verify", release, fails=True)


def test_pretraining_leaves_the_declared_scaling_in_place():
    scaling = {"mean": [7.0], "deviation": [3.0]}
    settings = PUBLIC.params(
        model=PAPER_MODEL | {"adaln": "vanilla", "scaling": scaling}, pretraining={"steps": 2}
    )
    params = Params.model_validate(settings)
    series = workload.SeriesWorkload.from_experiment(
        params.datasets["records"], params.experiments["main"]
    )
    before, after = series.build().module, series.initial_model(None).module
    assert (float(after.scaler.mean), float(after.scaler.deviation)) == (7, 3)
    assert not after.denoiser.from_tokens.weight.equal(before.denoiser.from_tokens.weight)
