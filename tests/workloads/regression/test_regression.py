import json
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch
from mlflow import MlflowClient
from sklearn import metrics as sklearn

from dplib import InputError, load
from dplib.params.loading import load_params
from dplib.results.evaluation import Estimate
from dplib.workloads.regression.report import BIASED, NARROW, RegressionReport, RegressionScores
from tasks.tracker import tracking_uri
from tests.support import stages
from tests.support.arrays import settings_of, side, train_by_recipe

TABLE = {"kind": "table", "path": "data/bills.csv", "label": "cost"}
TABLE |= {"numbers": {"size": [0, 1], "cost": [0, 1000]}, "categories": {"area": ["a", "b"]}}


def bills(count, seed):
    """Costs fill a tenth of their range, and vary three times as much in one area."""
    random = np.random.default_rng(seed)
    size, area = random.uniform(size=count), random.integers(2, size=count)
    cost = 100 + 20 * np.sin(5 * size) + (2 + 4 * area) * random.normal(size=count)
    return pl.DataFrame({"size": size, "area": np.array(["a", "b"])[area], "cost": cost})


def validated(rows):
    columns = {"number:size": "size", "category:area": (pl.col("area") == "b").cast(pl.Int64)}
    return rows.select(unit=pl.int_range(pl.len()).cast(pl.String), label="cost", **columns)


@pytest.fixture(scope="module")
def graded():
    privacy = {"epsilon": 3, "delta": 1e-6}
    workload, experiment = settings_of(TABLE, workload="regression", privacy=privacy)
    splits = {"train": validated(bills(5000, 0)), "test": validated(bills(3000, 1))}
    splits["public"] = validated(bills(40, 2))
    model = train_by_recipe(workload, experiment, splits["train"])
    [found] = workload.evaluate([model], splits, experiment.evaluation, torch.device("cpu"), False)
    return workload.outputs(model, splits["test"]).numpy().T, splits["test"], found


def test_with_nothing_set_the_error_is_near_the_least_and_intervals_hold_in_each_area(graded):
    (mean, low, high), test, _ = graded
    cost, area = test["label"].to_numpy(), test["category:area"].to_numpy()
    assert sklearn.root_mean_squared_error(cost, mean) < 1.1 * np.sqrt((2**2 + 6**2) / 2)
    for rows in (area == 0, area == 1):
        assert ((low <= cost) & (cost <= high))[rows].mean() == pytest.approx(0.9, abs=0.04)


def test_the_figures_are_scikit_learns(graded):
    (mean, low, high), test, found = graded
    cost = test["label"].to_numpy()
    ends = [sklearn.mean_pinball_loss(cost, q, alpha=a) for q, a in ((low, 0.05), (high, 0.95))]
    expected = {
        "r2": sklearn.r2_score(cost, mean),
        "rmse": sklearn.root_mean_squared_error(cost, mean),
        "mae": sklearn.mean_absolute_error(cost, mean),
        "bias": (mean - cost).mean(),
        "pinball": np.mean(ends),
    }
    assert {key: found.metrics[key] for key in expected} == pytest.approx(expected)
    baselines = {name: each["r2"].value for name, each in found.scores.methods.items()}
    assert abs(baselines["mean"]) < 0.01 < 0.85 < baselines["trees"]
    assert 0.5 < baselines["public_only"] < baselines["ridge"]
    for name in ("trees", "ridge"):
        assert found.scores.methods[name]["coverage"].value == pytest.approx(0.9, abs=0.03)
    assert found.metrics["adversarial_rmse"] > found.metrics["clean_rmse"]


def test_the_plotted_parts_are_tenths_by_prediction(graded):
    (mean, low, high), test, found = graded
    cost, top, part = test["label"].to_numpy(), mean.argsort()[-300:], found.scores.parts[-1]
    shown = (part.predicted, part.label.value, part.below.value, part.above.value)
    expected = [each[top].mean() for each in (mean, cost, cost < low, cost > high)]
    assert (len(found.scores.parts), shown) == (10, pytest.approx(expected))


@pytest.mark.parametrize(
    ("coverage", "bias", "kinds"),
    [(0.86, 0.1, []), (0.8, 0.1, [NARROW]), (0.9, -0.2, [BIASED]), (0.9, 0.2, [BIASED])],
)
def test_intervals_and_means_that_are_clearly_off_are_findings(coverage, bias, kinds):
    figures = {"coverage": coverage, "bias": bias, "rmse": 1.0}
    own = {key: Estimate(value=x, low=x - 0.02, high=x + 0.02) for key, x in figures.items()}
    result = SimpleNamespace(scores=RegressionScores(methods={"model": own}))
    assert [each.kind for each in RegressionReport().findings(result)] == kinds


@pytest.mark.parametrize("name", ["linear", "mlp"])
def test_a_skewed_label_gets_its_mean_and_both_ends_of_its_interval(name):
    random = np.random.default_rng(0)
    size = random.uniform(size=12_000)
    cost = 20 * np.exp(2 * size + 0.8 * random.normal(size=len(size)))
    rows = side(cost, **{"number:size": size})
    dataset = TABLE | {"numbers": {"size": [0, 1], "cost": [0, 3000]}, "categories": {}}
    keys = {"privacy": {"epsilon": 3, "delta": 1e-6}, "model": {"name": name}}
    workload, experiment = settings_of(dataset, workload="regression", **keys)
    model = train_by_recipe(workload, experiment, rows[:4000])
    mean, low, high = workload.outputs(model, rows[4000:]).numpy().T
    true = 20 * np.exp(2 * size[4000:] + 0.8**2 / 2)
    assert mean.sum() == pytest.approx(true.sum(), rel=0.05)
    assert sklearn.r2_score(true, mean) > 0.95
    assert [(cost[4000:] < low).mean(), (cost[4000:] > high).mean()] == pytest.approx(
        [0.05, 0.05], abs=0.02
    )


def test_it_gets_the_ledger_gates_groups_report_mlflow_and_predict(tmp_path, dplib, monkeypatch):
    (tmp_path / "data").mkdir()
    rows = bills(400, 0).with_columns(cost=pl.col("cost").shift(1, fill_value=5000))
    rows.write_csv(tmp_path / "data/bills.csv")
    (tmp_path / "data.dvc").write_text("outs:\n- {path: data, md5: abc.dir}\n")
    dataset = TABLE | {"group": "area", "population": 400, "budget": {"epsilon": 99, "delta": 1e-4}}
    main = {"dataset": "bills", "workload": "regression", "training": {"steps": 5}}
    main |= {"privacy": {"noise_multiplier": 2, "delta": 1e-6}, "release": {"metrics_epsilon": 1}}
    main["model"] = {"standardize": True}
    main["require"] = {"r2": -1e6, "worst_group_rmse": 1e6}
    stages.prepare(tmp_path, {"datasets": {"bills": dataset}, "experiments": {"main": main}})
    stages.run(tmp_path, "train", "diagnose", "evaluate", "release", "report")

    monkeypatch.chdir(tmp_path)
    statement = load("release/main").statement
    assert "epsilon recomputes" in dplib("verify", "release/main")
    assert sum("label's mean" in (each.statistic or "") for each in statement.mechanisms) == 2
    assert statement.metrics.keys() == {"mae", "coverage"}
    assert json.loads(dplib("budget", "--json"))["datasets"]["bills"]["spent"]["runs"] == 1
    assert stages.read(tmp_path, "out/ingest/bills/quality.json")["clamped_numbers"] == 1
    page = (tmp_path / "out/report/index.html").read_text()
    assert "no twin" not in page  # the better yardstick stands in for one
    assert all(said in page for said in ("Gates passed: r2", "By area", "Trees, not private"))
    [run] = MlflowClient(tracking_uri()).search_runs(["1"])
    assert run.data.metrics["r2"] == stages.read(tmp_path, "out/evaluate/main/metrics.json")["r2"]

    (tmp_path / "new.csv").write_text("area,size\nb,0.5\n,\n")
    dplib("predict", "release/main", "new.csv", "-o", "costs.csv")
    inputs = torch.tensor([[0.5, 0, 0, 1, 0]])
    written = pl.read_csv("costs.csv")
    assert written.columns == ["mean", "q05", "q95"]
    np.testing.assert_allclose(written[:1], load("release/main").model(inputs).detach(), rtol=1e-5)

    dplib("predict", "release/main", "data/bills.csv", "-o", "costs.csv")
    printed = dplib("evaluate", "release/main", "data/bills.csv", "--json")
    expected = sklearn.r2_score(rows["cost"], pl.read_csv("costs.csv")["mean"])
    assert json.JSONDecoder().raw_decode(printed)[0]["r2"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("dataset", "workload", "said"),
    [
        ({"classes": ["a", "b"]}, "regression", "either list the label's values in `classes` or"),
        ({"numbers": {"size": [0, 1]}}, "regression", "give its range under `numbers`"),
        ({"numbers": {}, "classes": ["a", "b"]}, "regression", "needs a numeric label"),
        ({}, "classification", "needs `classes`"),
    ],
)
def test_a_label_has_classes_or_a_range_as_its_workload_needs(dataset, workload, said):
    with pytest.raises(InputError, match=said):
        settings_of(TABLE | dataset, workload=workload)


def test_init_pays_for_the_range_of_a_numeric_label(tmp_path, dplib):
    bills(4000, 0).write_csv(tmp_path / "bills.csv")
    dplib("init", "study", "--data", "bills.csv", "--label", "cost", cwd=tmp_path)
    params = load_params(tmp_path / "study/params.yaml")
    [dataset] = params.datasets.values()
    assert (params.experiments["main"].workload, dataset.unconfirmed) == ("regression", ())
    low, high = dataset.numbers["cost"]
    assert -1 < low < 80 < 120 < high < 300


def test_init_takes_a_numeric_target_and_keeps_an_input_that_the_vote_missed(tmp_path, dplib):
    rows = bills(1000, 0).select(target="cost", town=pl.format("t{}", pl.int_range(pl.len()) % 60))
    rows.write_csv(tmp_path / "bills.csv")
    dplib("init", "study", "--data", "bills.csv", "--unit", "none", cwd=tmp_path)
    [dataset] = load_params(tmp_path / "study/params.yaml").datasets.values()
    assert (dataset.label, dataset.classes, len(dataset.categories["town"])) == ("target", None, 60)
    assert "categories" in dataset.unconfirmed
