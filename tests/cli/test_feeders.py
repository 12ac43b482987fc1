"""Sums, origins, quantiles and paths, through the commands and through Python."""

import shutil
from datetime import date, datetime

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import dplib as api
from tests.support.workloads import MARKER_ID, meter_rows

TIME, METER = pl.col("time"), pl.col("meter")


@pytest.fixture(scope="module")
def predict(trained):
    release = api.load(trained / "release/main")
    return lambda frame, **options: release.predict(frame, **{"samples": 19} | options)


@pytest.fixture(scope="module")
def homes():
    """Four homes on two feeders, from 1 to 10 January."""
    table = pl.DataFrame([*meter_rows(4)], ["meter", "time", "kwh"], orient="row")
    feeder = pl.when(meter(2) > METER).then(pl.lit("North")).otherwise(pl.lit("South"))
    return table.with_columns(TIME.str.to_datetime(), pl.col("kwh").cast(float), feeder=feeder)


def meter(number):
    return pl.lit(f"{MARKER_ID}-{number}")


def summed(rows):
    return rows.group_by("time").agg(pl.sum("mean")).sort("time")


@pytest.mark.parametrize("horizon", ["5h", "30h"])
def test_a_sums_mean_is_the_sum_of_its_units_means(predict, homes, horizon):
    each, whole = predict(homes, horizon=horizon), predict(homes, horizon=horizon, sum=True)
    assert whole.schema == each.schema
    assert_frame_equal(whole["time", "mean"], summed(each))
    assert ((whole["q05"] < whole["mean"]) & (whole["mean"] < whole["q95"])).all()


def test_a_unit_that_ends_early_or_has_just_begun_still_counts(predict, homes, capsys):
    ended = homes.filter((meter(0) != METER) | (datetime(2024, 1, 9, 5) > TIME))
    total = predict(ended, sum=True)
    assert "1 of the units end before the sum begins" in capsys.readouterr().err
    assert_frame_equal(total["time", "mean"], summed(predict(ended, origin="2024-01-11")))

    # Three more homes like each of the four, which have been read for only five hours.
    new = homes.filter(datetime(2024, 1, 10, 19) <= TIME)
    more = pl.concat([homes, *(new.with_columns(METER + name) for name in "abc")])
    usual = predict(homes, sum=True)["mean"].to_list()
    assert (predict(more, sum=True)["mean"] / 4).to_list() == pytest.approx(usual, rel=1e-4)
    assert "12 of the units have too little history" in capsys.readouterr().err

    gone = new.with_columns(METER + "x", TIME.dt.offset_by("-1y"))
    assert predict(pl.concat([homes, gone]), sum=True)["mean"].to_list() == pytest.approx(usual)
    assert "4 of the units have no reading in the last" in capsys.readouterr().err
    assert predict(new, sum=True)["mean"].null_count() == 24


def test_groups_come_from_a_column_or_from_a_table_of_units(predict, homes, capsys):
    expected = predict(homes, sum_by="feeder")
    north = predict(homes.filter(feeder="North"), sum=True)
    assert_frame_equal(expected.filter(unit="North").drop("unit"), north.drop("unit"))
    units = homes["meter", "feeder"].unique().sort("meter")
    wide = homes.pivot("meter", index="time", values="kwh")
    options = {"layout": "column-per-unit", "sum_by": "feeder"}
    assert_frame_equal(predict(wide, **options, group_path=units.to_pandas()), expected)
    with pytest.raises(api.InputError, match="give a table of units"):
        predict(wide, **options)

    partly = predict(homes.drop("feeder"), sum_by="feeder", group_path=units[:3])
    assert partly["unit"].unique(maintain_order=True).to_list() == ["(none)", "North", "South"]
    assert_frame_equal(summed(partly), summed(expected))
    assert "1 of the units have no group" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("offset", "keys", "origin"),
    [
        ("", {}, "9 Jan 2024 6:00"),
        ("", {"time_marks": "end"}, datetime(2024, 1, 9, 6)),
        ("", {"timezone": "America/New_York"}, "2024-01-09T11:00Z"),
        ("", {"timezone": "Europe/Berlin", "date_order": "day-first"}, "09/01/2024 06:00"),
        ("+09:00", {}, "2024-01-09T06"),
    ],
)
def test_an_origin_gives_what_a_file_that_ends_there_gives(predict, homes, offset, keys, origin):
    is_before = datetime(2024, 1, 9, 6) > TIME
    later = homes.filter(~is_before).with_columns(METER + "new")
    rows = pl.concat([homes, later]).with_columns(is_before=is_before)
    rows = rows.with_columns(TIME.dt.to_string("%F %T") + offset)
    expected = predict(rows.filter("is_before"), **keys)
    assert_frame_equal(predict(rows, origin=origin, **keys), expected)


def test_a_register_is_not_read_at_the_origin(predict, homes):
    dial = homes.with_columns(pl.col("kwh").cum_sum().over("meter"))
    leaps = dial.with_columns(pl.col("kwh") + 50 * (datetime(2024, 1, 9) <= TIME))
    options = {"cumulative": True, "origin": date(2024, 1, 9), "sum": True}
    assert_frame_equal(predict(leaps, **options), rows := predict(dial, **options))
    assert rows["time"][0] == datetime(2024, 1, 9)


@pytest.mark.parametrize("options", [{"horizon": "26h"}, {"task": "impute"}])
def test_no_unit_changes_anothers_figures_or_paths(predict, homes, options):
    holed = homes.filter(~TIME.is_between(datetime(2024, 1, 5), datetime(2024, 1, 6, 3)))
    for paths in (False, True):
        alone, among = (
            predict(rows, **options, paths=paths).filter(pl.col("unit") == meter(2))
            for rows in (holed.filter(meter(2) == METER), holed)
        )
        assert_frame_equal(alone, among, rel_tol=1e-4, abs_tol=1e-5)


def test_the_paths_of_two_units_are_drawn_apart(predict, homes):
    first = homes.filter(meter(0) == METER)
    twins = predict(pl.concat([first, first.with_columns(METER + "b")]), paths=True, samples=100)
    noon = twins.filter(TIME.dt.hour() == 12).pivot("unit", index="path", values="value")
    assert abs(noon.select(pl.corr(*noon.columns[1:], method="spearman")).item()) < 0.35


@pytest.mark.parametrize("command", [["forecast"], ["forecast", "--sum-by", "feeder"], ["impute"]])
def test_the_paths_agree_with_the_quantiles(command, release, dplib, homes, tmp_path):
    readings = homes.filter(meter(2) > METER, TIME.dt.date() != date(2024, 1, 6))
    readings.write_csv(tmp_path / "in.csv")
    files = [release, tmp_path / "in.csv", "-o", tmp_path / "out.csv"]
    options = ["--quantiles", "0.9,0.1,0.975", "--paths", tmp_path / "p.csv", "--samples", "100"]
    dplib(*command, *files, *options)
    figures, paths = (pl.read_csv(tmp_path / name) for name in ("out.csv", "p.csv"))
    assert figures.columns == ["unit", "time", "channel", "mean", "q10", "q90", "q97.5"]
    assert paths.columns == ["unit", "time", "channel", "path", "value"]
    both = paths.join(figures, ["unit", "time", "channel"])
    assert both.height == paths.height == 100 * figures.height
    assert 0.7 < both["value"].is_between(both["q10"], both["q90"]).mean() < 0.9


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--quantiles 10,90", "like 0.1,0.9"),
        ("--origin soon", "write it like 2024-03-09"),
        ("--origin 03/01/2024", "the day or with the month"),
        ("--origin 2023-01-01", "no reading lies before --origin"),
        ("--origin 2025-01-01", "follows their readings closely"),
        ("--origin 2025-01-01 --sum", "follows their readings closely"),
        ("--origin 2024-01-09T00:00+01:00", "the readings' times have none"),
        ("--sum --sum-by feeder", "and not both"),
        ("--sum-by street", "has it in --group-path"),
        ("--sum-by street --group-path units.csv", "no column 'street'"),
        ("--group-path units.csv", "in --sum-by"),
        ("--sum-by feeder --group-path units.csv --paths units.csv", "is an input"),
        ("--paths out.csv", "the same file"),
    ],
)
def test_a_wrong_option_is_refused_with_a_remedy(options, cause, release, dplib, homes, tmp_path):
    homes.write_csv(tmp_path / "in.csv")
    shutil.copy(tmp_path / "in.csv", tmp_path / "units.csv")
    command = ["forecast", release, "in.csv", "-o", "out.csv", *options.split()]
    printed = dplib(*command, fails=True, cwd=tmp_path)
    assert cause in printed
    assert MARKER_ID not in printed
    assert not (tmp_path / "out.csv").exists()
