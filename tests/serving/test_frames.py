"""A frame, however its user holds it, gets the rows that the command writes for the file."""

import json
import tempfile
from datetime import date, timedelta, timezone
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from PIL import Image

import dplib as api
from dplib.data.series import ingest
from dplib.release.folder import read_statement, write_release
from tests.serving.cases import SHORT, assert_same, every_case
from tests.support.workloads import MARKER_ID, MARKER_VALUE, OWN_MODEL

pytestmark = pytest.mark.usefixtures("here")


@pytest.fixture
def written(dplib, tmp_path):
    """What a command writes for a frame that was saved as CSV."""

    def written(command, release, frame, *options):
        frame.to_csv(tmp_path / "in.csv", index=False)
        dplib(command, release, tmp_path / "in.csv", "-o", tmp_path / "out.parquet", *options)
        return pl.read_parquet(tmp_path / "out.parquet")

    return written


@pytest.fixture
def declared(tmp_path):
    """A copy of a release, as if its data set had these keys."""

    def declared(name, **keys):
        source = Path("release", name)
        config = json.loads((source / "config.json").read_text())
        config["data"] |= keys
        weights = {"model.safetensors": (source / "model.safetensors").read_bytes()}
        write_release(tmp_path / name, weights, config, read_statement(source))
        return tmp_path / name

    return declared


def forecaster(folder="release/own-model"):
    """The quick one. All forecasters read their input alike."""
    return api.load(folder, workload=OWN_MODEL)


def meters():
    one = pd.read_csv("inputs/meters.csv", parse_dates=["time"])
    frame = pd.concat([one.assign(meter=7), one.assign(meter=12, kwh=one["kwh"] * 2)[:-5]])
    frame = frame.reset_index(drop=True)
    frame.loc[[200, 201, 400], "kwh"] = np.nan
    return frame


@every_case
def test_each_workload_answers_in_kind_with_the_commands_rows(case, dplib, tmp_path):
    release, frame = api.load(f"release/{case.release}", workload=case.code), case.frame()
    expected = case.written(dplib, tmp_path)
    for given, kind in ((frame, pd.DataFrame), (pl.from_pandas(frame).lazy(), pl.DataFrame)):
        answers = release.predict(given, **case.options)
        assert isinstance(answers, kind)
        assert_same(answers, expected)
    model, statement = release
    assert isinstance(model, torch.nn.Module)
    assert statement == read_statement(Path("release", case.release))


def test_readings_are_read_alike_in_any_types(written):
    frame, release = meters(), forecaster()
    expected = written("forecast", "release/own-model", frame, "--workload", OWN_MODEL)
    texts = frame.astype(str).where(frame.notna(), None)
    mixed = frame.astype(object)
    mixed.loc[::2] = texts.loc[::2].astype(object)
    ways = {
        "typed": frame,
        "nanoseconds": frame.astype({"time": "datetime64[ns]"}),
        "categorical": frame.astype("category"),
        "nullable": frame.convert_dtypes(),
        "arrow": frame.convert_dtypes(dtype_backend="pyarrow"),
        "float ids": frame.astype({"meter": float}),
        "texts": texts,
        "mixed cells": mixed,
        "json": pd.DataFrame(json.loads(frame.to_json(orient="records", date_format="iso"))),
        "milliseconds": frame.assign(time=frame["time"].dt.as_unit("ms").astype("int64")),
        "indexed": frame.set_index(["meter", "time"]),
        "nameless index": frame.set_index("time").rename_axis(None),
        "index and column": frame.set_index("time", drop=False),
        "shuffled": frame.sample(frac=1, random_state=0),
        "other columns": frame.assign(junk=[[1], {"a": 1}, object(), None, 1] * (len(frame) // 5)),
        "other spelling": frame.rename(columns=str.upper),
        "polars": pl.from_pandas(frame, nan_to_null=False).cast({"meter": pl.UInt8}),
    }
    for name, given in ways.items():
        answers = release.predict(given)
        assert expected.equals(pl.DataFrame(answers)), name


def test_gaps_are_filled_and_the_keys_of_set_are_keywords(written):
    frame, flags = meters(), ["--samples", 19, "--set", "timezone=Europe/Berlin"]
    expected = written("impute", "release/diffusion", frame, *flags)
    assert expected.height == 3
    options = {"task": "impute", "samples": 19, "timezone": "Europe/Berlin"}
    assert_same(api.load("release/diffusion").predict(frame, **options), expected)


@pytest.mark.parametrize("zone", ["Europe/Berlin", timezone(timedelta(hours=5, minutes=30))])
def test_times_with_a_zone_stay_the_same_instants(zone, written):
    frame = meters()
    frame["time"] = frame["time"].dt.tz_localize("UTC").dt.tz_convert(zone)
    expected = written("forecast", "release/own-model", frame, "--workload", OWN_MODEL)
    answers = forecaster().predict(frame)
    assert answers["time"].min() == frame["time"].iloc[-1] + timedelta(hours=1)
    assert str(answers["time"].dt.tz) == (zone if isinstance(zone, str) else "UTC")
    assert_same(answers.assign(time=answers["time"].dt.tz_convert("UTC")), expected)


def test_every_layout_of_a_file_is_one_of_a_frame(declared):
    frame = meters().dropna()
    expected = pl.from_pandas(forecaster().predict(frame))
    wide = frame.pivot(index="time", columns="meter", values="kwh")
    assert_same(forecaster().predict(wide, layout="column-per-unit"), expected)
    parted = frame.assign(day=frame["time"].dt.normalize(), clock=frame["time"].dt.time)
    by_day = parted.pivot(index=["meter", "day"], columns="clock", values="kwh")
    assert_same(forecaster().predict(by_day, time="day"), expected)
    assert_same(forecaster().predict(parted.drop(columns="time"), time=["day", "clock"]), expected)

    by_file = forecaster(declared("own-model", layout="file-per-unit"))
    assert_same(by_file.predict(frame), expected)
    alone = by_file.predict(frame[frame["meter"] == 7].drop(columns="meter"))
    assert_same(alone, expected.filter(unit="7").with_columns(unit=pl.lit("")))


def test_records_are_read_alike_in_any_types_and_keep_their_index(written):
    frame = pd.DataFrame(
        {"patient": [3, 3, 10, 11], "dose": [0.25, np.nan, 1, 7], "ward": ["a", "b", None, "A"]},
        index=["w", "x", "x", "z"],
    )
    expected, release = written("predict", "release/table", frame), api.load("release/table")
    before = frame.copy()
    mixed = frame.assign(dose=["0.25", "?", 1, np.float32(7)])
    for given in (frame, frame.astype("category"), frame.convert_dtypes(), mixed):
        answers = release.predict(given)
        assert_same(answers, expected)
        assert answers.index.equals(frame.index)
    pd.testing.assert_frame_equal(frame, before)
    assert_same(release.predict(frame.set_index("patient")).reset_index(drop=True), expected)
    assert_same(
        release.predict(frame.assign(dose=["0,25", None, 1.0, 7]), decimal="comma"), expected
    )
    chosen = release.predict(frame.assign(site=[1, 2, 1, 2]), where={"site": 2})
    assert [*chosen.index] == ["x", "z"]
    assert_same(chosen, expected[[1, 3]])


def test_a_frame_read_without_a_header_gets_the_declared_columns(declared):
    expected = api.load("release/table").predict(Path("inputs/visits.csv"))
    release = api.load(declared("table", columns=["patient", "dose", "ward", "label"]))
    assert_same(
        release.predict(pd.read_csv("inputs/visits.csv", header=None, skiprows=1)), expected
    )
    unnamed = pl.read_csv("inputs/visits.csv", has_header=False, skip_rows=1)
    assert_same(release.predict(unnamed[:, :3]), expected)


def test_an_image_is_pixels_or_a_picture_and_never_a_path():
    release, files = api.load("release/images"), sorted(Path("inputs/pictures").iterdir())
    expected = release.predict("inputs/pictures").with_columns(name=pl.Series(["0", "1", "2"]))
    pictures = [Image.open(file).copy() for file in files]
    arrays = [*map(np.asarray, pictures)]
    nested = pl.DataFrame({"image": [each.tolist() for each in arrays]})
    ways = [pictures, arrays, [each / 255 for each in arrays], [*map(Path.read_bytes, files)]]
    for frame in (*(pd.DataFrame({"image": way}) for way in ways), nested, nested.to_pandas()):
        assert_same(release.predict(frame), expected)
    for cell, problem in ((str(files[0]), "is no image"), (arrays[0][1:], "has the shape")):
        with pytest.raises(api.InputError, match=f"row 2, column 'image': .*{problem}"):
            release.predict(pd.DataFrame({"image": [arrays[0], cell]}))


def test_households_are_asked_for_by_keywords_or_by_one_row():
    release = api.load("release/synthesis")
    made = release.predict(units=2, start=date(2025, 3, 3))
    assert (made["unit"].n_unique(), made["time"].min().date()) == (2, date(2025, 3, 3))
    assert_same(release.predict(pl.DataFrame({"units": 2, "start": "2025-03-03"})), made)
    with pytest.raises(api.InputError, match="reads none"):
        release.predict(meters())


def test_a_model_of_ones_own_predicts_only_with_code_that_the_caller_gives():
    with pytest.raises(api.InputError, match=f'workload="{OWN_MODEL}"'):
        api.load("release/own-model")
    built = forecaster()
    passed = api.load("release/own-model", forecaster().model)
    assert_same(passed.predict(meters()), pl.from_pandas(built.predict(meters())))
    with pytest.raises(api.InputError, match="call `model` itself"):
        api.Release(*built).predict(meters())


@pytest.mark.parametrize(
    ("change", "options", "said"),
    [
        (lambda f: f.assign(kwh=f"{MARKER_VALUE}kWh"), {}, "the frame, row 1, column 'kwh'"),
        (lambda f: f.assign(time=MARKER_VALUE + "h"), {}, "the frame, row 1, column 'time'"),
        (lambda f: f.assign(kwh=[[0.5]] * len(f)), {}, "holds lists"),
        (lambda f: f.assign(time="01/02/2024 00:00")[:1], {}, "date_order='day-first' or"),
        (lambda f: f.drop(columns="kwh"), {}, "no column 'kwh'"),
        (lambda f: f[:0], {}, "has no rows"),
        (lambda f: pd.concat([f, f], axis=1), {}, "column 4 has the name of an earlier"),
        (lambda f: f.to_numpy(), {}, "of type ndarray"),
        (lambda f: None, {}, "takes a polars or pandas DataFrame"),
        (lambda f: f, {"horizn": "1d"}, "did you mean 'horizon'"),
        (lambda f: f, {"horizon": "90min"}, "`horizon` should be a multiple of 1h"),
        (lambda f: f, {"samples": 3}, "samples is 3"),
        (lambda f: f, SHORT | {"task": "impute"}, "takes no `horizon`"),
    ],
)
def test_a_refusal_says_where_and_quotes_no_record(change, options, said):
    with pytest.raises(api.InputError, match=said) as error:
        forecaster().predict(change(meters().assign(meter=MARKER_ID)[:240]), **options)
    assert MARKER_ID not in str(error.value)
    assert MARKER_VALUE not in str(error.value)


def test_a_frame_never_reaches_the_disk(monkeypatch, tmp_path):
    release = forecaster()
    monkeypatch.setattr(ingest, "_IN_MEMORY_BYTES", 1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(FileNotFoundError):  # a file of this size would wait on disk
        release.predict("inputs/meters.csv")
    assert len(release.predict(meters())) > 0
