"""The release in service, as exports arrive and trainings come and go."""

import json
import shutil
from contextlib import chdir
from datetime import UTC, date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
import torch

import dplib
from dplib import clock
from dplib.data.series.panel import Panel
from dplib.report.plotting import COLOURS
from dplib.report.sections.dataset import dataset_section
from dplib.report.sections.service import quality_figure
from dplib.stages import monitor
from dplib.stages.plan import planned
from dplib.stages.results import dataset_results, finished, print_summary, write_report
from dplib.workloads.synthesis.evaluation import score_week
from dplib.workloads.synthesis.weeks import Weeks
from flows.run import _overview
from tasks.tracker import open_tracker
from tests.report.arms import text_of
from tests.support import stages
from tests.support.workloads import MARKER_ID, WORKLOADS, write_meters, write_visits

SERIES, TABLE = WORKLOADS["diffusion"], WORKLOADS["table"]
FIRST_MONDAY = datetime(2024, 1, 1)
_EVALUATED = ("membership", "metrics")
LATER = ("diagnose", "evaluate", "release")


@pytest.fixture(autouse=True)
def undrawn(monkeypatch):
    monkeypatch.setattr("dplib.report.page.draw", lambda plot: "")


def report(folder, **unfinished):
    """The history after a report, and the page as text."""
    with chdir(folder):
        write_report(unfinished)
        return monitor.read_history("main"), text_of((folder / "out/report/index.html").read_text())


def arrive(folder, params):
    """Read the files in data/ anew, and train nothing."""
    stages.prepare(folder, params)
    return report(folder, main="train@main failed: over budget")


@pytest.fixture(scope="module")
def readings(tmp_path_factory):
    write_meters(file := tmp_path_factory.mktemp("readings") / "all.csv", units=12, days=42)
    return pl.read_csv(file, try_parse_dates=True)


def export(folder, readings, first_day, days):
    start = FIRST_MONDAY + timedelta(first_day)
    rows = readings.filter(pl.col("time").is_between(start, start + timedelta(days), "left"))
    rows.write_csv(folder / "data/records.csv", datetime_format="%F %T")


def series_params(**keys):
    evaluation = {"readings": 6000, "sampled_readings": 50, "sampling_steps": 1}
    return SERIES.params(evaluation=evaluation | {"robustness": {"records": 0}}, **keys)


@pytest.fixture(scope="module")
def forecaster(tmp_path_factory, readings):
    """A release of the first two weeks, of which nothing has been reported."""
    folder = stages.lay_out(tmp_path_factory.mktemp("weeks"), SERIES, units=12)
    export(folder, readings, 0, 14)
    stages.run(stages.prepare(folder, series_params()), "train", *LATER)
    return folder


@pytest.fixture
def homes(forecaster, tmp_path):
    return shutil.copytree(forecaster, tmp_path / "homes", symlinks=True)


def weeks(history):
    numbers = {each.id: each.number for each in history.versions}
    return [(f"{x.time:%m-%d}", numbers[x.version], round(x.days)) for x in history.points]


def test_a_new_week_is_scored_by_forecasts_from_the_days_before(homes, readings, tmp_path):
    assert weeks(report(homes)[0]) == [("01-01", 1, 3), ("01-08", 1, 7)]
    export(homes, readings, 0, 21)
    history, page = arrive(homes, series_params())
    assert weeks(history)[2:] == [("01-15", 1, 7)]

    held_out = pl.read_parquet(homes / "out/validate/records/test.parquet")["unit"].unique()
    own = readings.filter(pl.col("meter").is_in(held_out.implode())).sort("meter", "time")
    release, errors, file = dplib.load(homes / "release/main"), [], tmp_path / "past.csv"
    days = own["kwh"].to_numpy().reshape(len(held_out), -1, 24)
    for day in range(14, 21):
        past = own.filter(pl.col("time") < FIRST_MONDAY + timedelta(day))
        past.write_csv(file, datetime_format="%F %T")
        said = release.predict(file, samples=19).sort("unit", "time")["mean"].to_numpy()
        errors.append(said - days[:, day].flatten())
    scored = {name: each["rmse"].value for name, each in history.points[-1].methods.items()}
    naive = days[:, 14:21] - days[:, 13:20]
    assert scored["model"] == pytest.approx(np.sqrt(np.square(errors).mean()), rel=1e-3)
    assert scored["seasonal_naive"] == pytest.approx(np.sqrt(np.square(naive).mean()), rel=1e-3)

    rows = page.partition("In its training period")[2]
    assert f"2024-01-15 v1 {scored['model']:.3f}" in rows
    assert [word for word in rows.split() if word in ("yes", "no")][:3] == ["no", "yes", "yes"]
    assert "on the readings of 2024-01-01 to 2024-01-11" in page  # three days were held out
    assert b"2024-01" not in b"".join(stages.contents(homes / "release").values())
    assert MARKER_ID not in (homes / ".dplib/history/main.json").read_text()


def test_weeks_outlive_a_rolling_export_and_keep_their_version(homes, readings, monkeypatch):
    first = report(homes)[0].points
    export(homes, readings, 7, 17)
    assert weeks(arrive(homes, series_params())[0])[2:] == [("01-15", 1, 7), ("01-22", 1, 3)]

    shutil.rmtree(homes / "out")
    export(homes, readings, 14, 21)
    stages.run(stages.prepare(homes, series_params(seed=1)), "train", "release")
    history, _ = report(homes, main="evaluate@main failed")
    assert history.points[:2] == first
    assert weeks(history)[2:] == [("01-15", 1, 7), ("01-22", 2, 7), ("01-29", 2, 7)]

    monkeypatch.setattr(monitor, "_score_release", None)  # the same data is not scored twice
    assert report(homes, main="evaluate@main failed")[0] == history


def test_a_history_begins_with_the_latest_weeks_and_then_misses_none(homes, readings, monkeypatch):
    monkeypatch.setattr(monitor, "_WEEKS_BACK", 1)
    assert weeks(report(homes)[0]) == [("01-08", 1, 7)]
    export(homes, readings, 0, 42)
    assert [x[0] for x in weeks(arrive(homes, series_params())[0])] == [
        *("01-08", "01-15", "01-22", "01-29", "02-05")
    ]


def test_the_plot_draws_each_week_and_its_ratio_to_each_baseline(homes):
    report(homes)
    with chdir(homes):
        service = finished().services["main"]
    errors, ratios = (
        {
            line.get_color(): [*line.get_ydata()]
            for line in panel.lines[::-1]
            if line.get_marker() != "None"
        }
        for panel in quality_figure(service).axes
    )
    model, naive, profile = (np.array(errors[each]) for each in COLOURS[:3])
    assert [*model] == [each.methods["model"]["rmse"].value for each in service.points]
    assert ratios[COLOURS[1]] + ratios[COLOURS[2]] == pytest.approx(
        [*model / naive, *model / profile]
    )


def test_synthetic_homes_are_set_beside_each_real_week():
    hours = np.arange(21 * 24)  # from Thursday 1970-01-01, so two whole weeks follow four days
    loads = np.where(hours < 11 * 24, 1.0, 2.0).astype(np.float32)[:, None]
    real = Panel(["a"], loads, np.array([len(hours)]), np.array([0]), np.array([0]))
    made, hour = Weeks.made(torch.full((3, 1, 7, 24), 1.5)), timedelta(hours=1)
    found = score_week(made, real, date(1970, 1, 12), hour)
    errors = {name: each["profile_error"].value for name, each in found.methods.items()}
    assert errors == {"model": 0.25, "last_week": 0.5}
    assert score_week(made, real, date(1970, 1, 19), hour) is None


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = stages.lay_out(tmp_path_factory.mktemp("arrivals"), TABLE)
    stages.run(folder, "train", *LATER)
    return folder


@pytest.fixture
def visits(classifier, tmp_path):
    return shutil.copytree(classifier, tmp_path / "visits", symlinks=True)


def accuracy(folder):
    """Of release/main on the held-out patients, by `predict`."""
    held_out = pl.read_parquet(folder / "out/validate/records/test.parquet")["unit"]
    rows = pl.read_csv(folder / "data/records.csv", infer_schema=False)
    said = dplib.load(folder / "release/main").predict(folder / "data/records.csv")["label"]
    return (said == rows["label"]).filter(rows["patient"].is_in(held_out.implode())).mean()


def test_a_refused_or_withheld_training_never_hides_the_release(visits, monkeypatch, capsys):
    stages.run(visits, "report")
    expected = [accuracy(visits)]
    write_visits(visits / "data/records.csv", units=70)
    _, page = arrive(visits, TABLE.params())
    expected.append(accuracy(visits))
    with chdir(visits):
        print_summary(finished())
        prefect = _overview(planned(), {"main": "over budget"})
    for said in (page.partition("Release Version")[0], capsys.readouterr().out, prefect):
        assert "over budget" in said
        assert "v1 since" in said
        assert f"accuracy {expected[-1]:.1%} (majority class" in said

    gated = TABLE.params(seed=1, require={"macro_f1": {"at_most": -1}})
    stages.run(stages.prepare(visits, gated), "train", *LATER)
    history, page = report(visits)
    assert "main withheld v1 in service" in page
    assert "withheld a gate failed: macro_f1" in page
    assert [each.number for each in history.versions] == [1, None]

    day = datetime.now(UTC).replace(microsecond=0) + timedelta(30)
    monkeypatch.setattr(clock, "now", lambda: day)
    stages.run(stages.prepare(visits, TABLE.params(seed=1)), "release", "report")
    history, _ = report(visits)
    expected.append(accuracy(visits))
    assert [(x.number, x.withheld, x.in_service) for x in history.versions[1:]] == [
        (2, None, [day])
    ]
    assert [x.methods["model"]["accuracy"].value for x in history.points] == pytest.approx(expected)

    with chdir(visits), open_tracker() as tracker:
        runs = tracker.client.search_runs([tracker.experiment_id])
        tags = {run.data.tags["service"]: run for run in runs}
        curve = tracker.client.get_metric_history(
            tags["in service"].info.run_id, "service/accuracy"
        )
    assert (len(runs), tags["replaced"].data.tags["service.version"]) == (2, "1")
    assert [x.value for x in sorted(curve, key=lambda x: x.step)] == pytest.approx(expected)


def test_a_model_that_was_not_promoted_says_why_everywhere(visits, capsys, monkeypatch):
    monkeypatch.setattr("dplib.stages.results.restore", lambda but: None)  # the receipt is made up
    receipt = stages.read(visits, file := "out/release/main.json")
    refused = receipt | {"statement": None, "not_promoted": "it is clearly worse"}
    (visits / file).write_text(json.dumps(refused))
    shutil.rmtree(visits / "release/main")
    history, page = report(visits)
    with chdir(visits):
        print_summary(finished())
        prefect = _overview(planned(), {})
    for said in (history.versions[0].withheld, page, capsys.readouterr().out, prefect):
        assert "it is clearly worse" in said


def test_on_newer_data_the_attack_stays_and_mlflow_gets_later_steps(visits):
    stages.run(visits, "report")
    attack, first = (stages.read(visits, f"out/evaluate/main/{x}.json") for x in _EVALUATED)
    write_visits(visits / "data/records.csv", units=70)
    stages.run(stages.prepare(visits, TABLE.params()), "evaluate", "release", "report")
    none, second = (stages.read(visits, f"out/evaluate/main/{x}.json") for x in _EVALUATED)
    page = text_of((visits / "out/report/index.html").read_text())
    assert none is None
    assert f"{attack['members']} in, {attack['others']} out" in page
    assert "The data has changed since" in page
    with chdir(visits), open_tracker() as tracker:
        [run] = tracker.client.search_runs([tracker.experiment_id])
        curve = tracker.client.get_metric_history(run.info.run_id, "nll")
    assert {x.step: x.value for x in curve} == {0: first["nll"], 1: second["nll"]}
    assert run.data.metrics["membership/auc"] == attack["auc"]["value"]


def test_the_budgets_course_ends_at_the_ledgers_totals(visits, monkeypatch):
    with chdir(visits):
        before = dataset_results(planned())["records"].budget.spent.epsilon
    day = clock.now() + timedelta(30)
    monkeypatch.setattr(clock, "now", lambda: day)
    stages.run(stages.prepare(visits, TABLE.params(seed=1)), "train")
    with chdir(visits):
        dataset = dataset_results(planned())["records"]
    [plot] = [
        each for each in dataset_section(dataset) if "over time" in getattr(each, "description", "")
    ]
    spent, limit = (line.get_ydata() for line in plot.draw().axes[0].lines)
    assert [*dict.fromkeys(spent)] == [0, before, dataset.budget.spent.epsilon]
    assert ({*limit}, dataset.course[-1].time) == ({100}, day)


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ({"classes": ["high", "low"]}, "reads other data"),
        ({"split": {"seed": 1}}, "trained on units that are now held out"),
    ],
    ids=["classes", "split"],
)
def test_a_release_is_not_scored_where_that_would_mislead(visits, keys, why):
    before, params = report(visits)[0], TABLE.params()
    params["datasets"]["records"] |= keys
    history, page = arrive(visits, params)
    assert history.points == before.points
    assert why in page
    assert "stays in service" in page


def test_a_damaged_history_or_release_costs_no_report(visits, capsys):
    report(visits)
    (file := visits / ".dplib/history/main.json").write_text("{")
    (visits / "release/main/model.safetensors").write_bytes(b"")
    write_visits(visits / "data/records.csv", units=50)
    history, page = arrive(visits, TABLE.params())
    assert "main.damaged" in capsys.readouterr().err
    assert (history.points, len(history.versions)) == ([], 1)
    assert "was altered" in page
    file.write_text(json.dumps({"format_version": 2}))
    with pytest.raises(dplib.InputError, match="newer dplib"):
        report(visits, main="it failed")
