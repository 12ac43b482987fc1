"""The recipes on the real data, against the figures that the docs promise."""

import json

import pytest
from ruamel.yaml import YAML

from dplib.release.folder import verify
from tests.support import stages

pytestmark = pytest.mark.slow


@pytest.fixture
def run_recipe(real_data, tmp_path, dplib):
    """Trains a recipe's `main` once, as it is, and scores it without the analyses that are slow."""

    def run(name, **scoring):
        dplib("init", tmp_path, "--recipe", name, "--data-from", real_data)
        params = YAML(typ="safe").load(tmp_path / "params.yaml")
        params["experiments"]["main"].pop("repeats", None)  # the metrics are the first one's
        evaluation = params["experiments"]["main"].setdefault("evaluation", {})
        evaluation |= {"robustness": {"records": 0}, "fairness": {"gradient_units": 0}} | scoring
        stages.run(stages.prepare(tmp_path, params), "train", "evaluate", "release")
        metrics = stages.read(tmp_path, "out/evaluate/main/metrics.json")
        return metrics, verify(tmp_path / "release/main")[0]

    return run


def test_london(run_recipe):
    metrics, statement = run_recipe("london")
    assert (statement.unit, round(statement.epsilon, 1)) == ("LCLid", 3)
    assert metrics["rmse_vs_seasonal_naive"] <= 0.80
    assert metrics["rmse_vs_mean_profile"] <= 0.985
    assert metrics["crps_vs_untrained"] <= 0.97
    assert metrics["gaps_rmse_vs_interpolation"] <= 0.80
    assert 0.85 <= metrics["coverage"] <= 0.95


def test_ett(run_recipe, tmp_path):
    metrics, statement = run_recipe("ett", sampling_steps=1)  # RMSE uses no samples
    assert (statement.unit, statement.windows_per_reading) == ("window", 192)
    assert statement.epsilon <= 8
    assert metrics["rmse"] <= 0.57

    params = stages.read(tmp_path, "params.yaml")
    params["experiments"]["quarter-hourly"]["training"]["steps"] = 2
    (tmp_path / "params.yaml").write_text(json.dumps(params))
    stages.run(tmp_path, "plan")
    stages.run(tmp_path, "train", "release", name="quarter-hourly")
    assert verify(tmp_path / "release/quarter-hourly")[0].windows_per_reading == 768


def test_adult(run_recipe):
    metrics, statement = run_recipe("adult")
    assert statement.epsilon <= 1
    assert metrics["accuracy"] >= metrics["logistic_accuracy"] - 0.01


@pytest.mark.parametrize("name", ["e2e", "dart"])
def test_a_text_recipe_starts_to_learn(name, real_data, tmp_path, dplib):
    """A hundredth of the training: the whole of it takes longer than all the tests."""
    dplib("init", tmp_path, "--recipe", name, "--data-from", real_data)
    params = YAML(typ="safe").load(tmp_path / "params.yaml")
    params["experiments"]["main"]["training"] |= {"steps": 6, "batch_size": 12}
    params["experiments"]["main"]["evaluation"] = {"records": 12, "inputs": 2}
    stages.run(stages.prepare(tmp_path, params), "train", "evaluate", "release")
    metrics = stages.read(tmp_path, "out/evaluate/main/metrics.json")
    assert metrics["nll"] < metrics["untuned_nll"]
    assert 7.9 < verify(tmp_path / "release/main")[0].epsilon <= 8
