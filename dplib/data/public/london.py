"""Cut the London recipe's slice out of the publisher's archive of 167 million readings."""

import gzip
from collections import Counter
from datetime import datetime, timedelta
from pathlib import Path

import polars as pl

from dplib.data.ids import Roster
from dplib.data.io.evidence import FormatEvidence
from dplib.data.io.files import write_whole
from dplib.data.series.config import SeriesFormat
from dplib.data.series.header import SeriesSpec
from dplib.data.series.readings import scan_readings
from dplib.errors import InputError

HOUSEHOLDS = 1000
_START, _END = datetime(2013, 1, 1), datetime(2013, 4, 1)
_RELEASE = SeriesFormat(
    unit="LCLid", time="DateTime", values=("KWH/hh (per half hour)",), decimal="point"
)
_GROUPS, _GROUPS_HEADER = "households.csv", b"LCLid,stdorToU,Acorn,Acorn_grouped\n"
_CLOCKS = [f"{_START + timedelta(minutes=30 * slot):%H:%M:%S}" for slot in range(48)]


def write_day_rows(archive: Path, target: Path) -> None:
    """Write the archive's first households in the first quarter of 2013, a day to a row, gzipped.

    Repeated times are averaged, and readings off the half hour are left out.
    """
    time = pl.col("time")
    days = (
        _first_households(archive)
        .unique()
        .sort("unit", "time", "value_0")
        .select("value_0", LCLid="unit", Date=time.dt.date(), clock=time.dt.strftime("%H:%M:%S"))
        .pivot("clock", index=["LCLid", "Date"], values="value_0", aggregate_function="mean")
    )
    absent = [pl.lit(None, pl.Float64).alias(clock) for clock in _CLOCKS if clock not in days]
    text = days.with_columns(absent).select("LCLid", "Date", *_CLOCKS).write_csv()
    target.write_bytes(gzip.compress(text.encode(), compresslevel=4, mtime=0))


def lay_out_groups(data_dir: Path, data_from: Path | None) -> str:
    """Put the households' groups beside their readings. Return a note if there are none."""
    target = data_dir / _GROUPS
    if not target.exists():
        folders = (data_from / "london_smart_meters", data_from) if data_from else ()
        sources = (folder / _GROUPS for folder in folders if (folder / _GROUPS).is_file())
        content = next((source.read_bytes() for source in sources), _GROUPS_HEADER)
        write_whole(target, lambda partial: partial.write_bytes(content))
    if target.read_bytes() != _GROUPS_HEADER:
        return ""
    return (
        f"The archive has no socio-economic groups, so {target} has only a header: add a row for "
        "each household to see the errors by group."
    )


def _first_households(archive: Path) -> pl.DataFrame:
    time = pl.col("time")
    parts: list[pl.DataFrame] = []
    seen: dict[str, None] = {}
    scanned = scan_readings(
        [archive], SeriesSpec(_RELEASE), FormatEvidence(), Counter(), Roster(_RELEASE)
    )
    for _, readings in scanned:
        part = readings.filter(
            time.is_between(_START, _END, closed="left"),
            time == time.dt.truncate("30m"),
            pl.col("value_0").is_not_null(),
        ).select(pl.col("unit").cast(pl.String), "time", "value_0")
        parts.append(part)
        seen |= dict.fromkeys(part["unit"].unique(maintain_order=True))
        # A household's rows lie together, so those before the newest one are complete.
        if len(seen) > HOUSEHOLDS:
            break
    if not seen:
        raise InputError(f"{archive}: has no readings from early 2013. Download it again.")
    return pl.concat(parts).filter(pl.col("unit").is_in([*seen][:HOUSEHOLDS]))
