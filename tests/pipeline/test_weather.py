"""A side file through the stages: what it trains and charges, and how a release is given it."""

import json
import shutil
from contextlib import chdir
from datetime import datetime, timedelta

import polars as pl
import pytest

import dplib
from dplib.errors import InputError
from dplib.params.loading import Params
from dplib.privacy.statement import SHARED_COVARIATES
from dplib.pyfunc import PyfuncModel
from dplib.stages.dependencies import training_digest
from dplib.stages.paid import standing_keys
from dplib.stages.plan import planned
from dplib.stages.planning import Training
from dplib.workspace.accounts import account_of
from tests.support import stages
from tests.support.workloads import WORKLOADS, write_csv, write_meters

CASE = WORKLOADS["diffusion"]
WEATHER = {"path": "data/secret-place.csv", "time": "time", "columns": ["temperature"]}


def write_weather(path, days):
    times = (datetime(2024, 1, 1) + timedelta(hours=hour) for hour in range(24 * days))
    write_csv(
        path, ([str(time), str(time.hour / 2 - time.day)] for time in times), "time,temperature"
    )


def params_with(covariates):
    params = CASE.params(predict="inbox.csv", windows={"context": "2d"})
    params["datasets"]["records"]["covariates"] = covariates
    params["experiments"]["homes"] = WORKLOADS["synthesis"].params()["experiments"]["main"]
    return params


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weather")
    write_weather(folder / WEATHER["path"], days=10)
    write_meters(folder / "inbox.csv", units=1)
    stages.lay_out(folder, CASE, params_with(WEATHER))
    stages.run(folder, "train", "evaluate", "release")
    return folder


@pytest.fixture
def study(released, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(released, tmp_path / "study"))
    return tmp_path / "study"


def training_of(folder, name):
    """All by which a paid model is found."""
    with chdir(folder):
        digest = training_digest(
            planned(), name, stages.read(folder, "out/validate/records/digests.json")
        )
        plan = stages.read(folder, f"out/plan/train/{name}.json")
        return digest, plan, standing_keys(planned(), name, digest, 0)


def test_longer_weather_in_another_file_forecasts_again_and_trains_nothing(study, capsys):
    before = training_of(study, "main"), stages.read(study, "out/fingerprint/main/train.json")
    stages.run(study, "predict")
    assert "'temperature' is unknown for 24 of the 24 steps ahead" in capsys.readouterr().err

    write_weather(study / "data/newer.csv", days=12)
    stages.prepare(study, params_with(WEATHER | {"path": "data/newer.csv"}))
    stages.run(study, "predict")
    said = capsys.readouterr()
    assert ("Wrote out/predict/main/inbox.csv" in said.out, "unknown" in said.err) == (True, False)
    assert (
        training_of(study, "main"),
        stages.read(study, "out/fingerprint/main/train.json"),
    ) == before


def test_covariates_call_for_another_forecaster_on_the_same_budget(study):
    before = {name: training_of(study, name) for name in ("main", "homes")}
    account = account_of(planned(), "records")
    params = params_with(None)
    del params["datasets"]["records"]["covariates"]
    stages.prepare(study, params)

    assert account_of(planned(), "records") == account
    assert training_of(study, "homes") == before["homes"]  # which never read the weather
    digest, _, keys = training_of(study, "main")
    assert digest != before["main"][0]
    assert keys.isdisjoint(before["main"][2])


def test_the_statement_says_which_covariates_it_does_not_protect(released):
    assert SHARED_COVARIATES in stages.read(released, "release/main/statement.json")["not_covered"]
    for layout, caveats in ((None, ()), ("column-per-unit", (SHARED_COVARIATES,))):
        params = params_with(["temperature"])
        params["datasets"]["records"]["layout"] = layout
        assert Training(Params.model_validate(params), "main", list).unstarted.caveats() == caveats


def test_a_private_data_set_is_no_side_file(study):
    params = params_with(WEATHER)
    params["datasets"]["rooms"] = CASE.dataset | {"path": "data/secret-*.csv"}
    with pytest.raises(InputError, match="also read as the private data set rooms"):
        stages.prepare(study, params)


def test_a_release_has_no_path_and_takes_weather_as_a_column_or_a_file(study):
    assert not any(b"secret-place" in each for each in stages.contents(study / "release").values())
    assert "temperature" in json.dumps(stages.read(study, "release/main/config.json"))
    write_weather(study / "ahead.csv", days=11)
    release, readings = dplib.load("release/main"), pl.read_csv("inbox.csv")
    joined = pl.read_csv("ahead.csv").join(readings, on="time", how="left")
    joined = joined.with_columns(meter=pl.lit(readings["meter"][0]))
    served = PyfuncModel(study / "release/main")

    answers = release.predict(readings, covariates="ahead.csv")
    assert answers["time"].min() == datetime(2024, 1, 11)
    other = pl.read_csv("ahead.csv").with_columns(pl.col("temperature").shuffle(0))
    assert not answers.equals(release.predict(readings, covariates=other))
    assert answers.equals(served.predict(joined))
    with pytest.raises(InputError, match=r"needs 'temperature'.* with `covariates`"):
        release.predict(readings)
    with pytest.raises(InputError, match="as columns of the input"):
        served.predict(readings, {"set": ["covariates=ahead.csv"]})
