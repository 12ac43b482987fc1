"""Bring a recipe's public files into a workspace, from a local folder or from their publisher."""

import gzip
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import polars as pl

from dplib.data.ids import Roster
from dplib.data.io.evidence import FormatEvidence
from dplib.data.io.files import copy_into, find_packed, write_whole
from dplib.data.public.dart40 import fetch_dart40
from dplib.data.public.download import (
    CORPORA,
    cache_folder,
    download,
    fetch_cifar,
    fetch_corpus,
    fetch_fashion,
    fetch_idx,
)
from dplib.data.series.config import SeriesFormat
from dplib.data.series.header import SeriesSpec
from dplib.data.series.readings import scan_readings
from dplib.data.simulated.homes import write_power_meter
from dplib.errors import InputError

ETT_URL = "https://raw.githubusercontent.com/zhouhaoyi/ETDataset/main/ETT-small"
ETT_SHA256 = {
    "ETTh1.csv": "f18de3ad269cef59bb07b5438d79bb3042d3be49bdeecf01c1cd6d29695ee066",
    "ETTm1.csv": "6ce1759b1a18e3328421d5d75fadcb316c449fcd7cec32820c8dafda71986c9e",
}
LONDON_PAGE = "https://data.london.gov.uk/dataset/smartmeter-energy-use-data-in-london-households"
LONDON_URL = (
    "https://data.london.gov.uk/download/vqm0d/04feba67-f1a3-4563-98d0-f3071e3d56d1/"
    "Partitioned%20LCL%20Data.zip"
)
# The publisher gives no checksum. Several users of the archive have recorded this one.
LONDON_SHA256 = "149a6a9c43c622fd0a14b7d11be055665317d3018d9fb7e1043bd51420bfaea5"
_LONDON_ARCHIVE = "Partitioned LCL Data.zip"
_LONDON_SLICE = "lcl_2013q1_day_rows.csv"
HOUSEHOLDS = 1000
_START, _END = datetime(2013, 1, 1), datetime(2013, 4, 1)
HOME, _HOME_FILE = "MAC000002", "MAC000002_long.csv"  # one household, with all its readings
_RELEASE = SeriesFormat(
    unit="LCLid", time="DateTime", values=("KWH/hh (per half hour)",), decimal="point"
)
_GROUPS, _GROUPS_HEADER = "households.csv", b"LCLid,stdorToU,Acorn,Acorn_grouped\n"
_CLOCKS = [f"{_START + timedelta(minutes=30 * slot):%H:%M:%S}" for slot in range(48)]


def fetch(recipe: str, data_dir: Path, data_from: Path | None) -> str | None:
    """Put a recipe's files under `data_dir`, keeping any already there; return a note or None."""
    # A recipe like NAME-paper or NAME-study has the files of NAME.
    name = next((name for name in _RECIPES if f"{recipe}-".startswith(f"{name}-")), None)
    if name is None:
        raise InputError(f"Recipe {recipe!r} has no files; choose from {', '.join(_RECIPES)}.")
    if data_from is not None and not data_from.is_dir():
        raise InputError(f"{data_from}: no such folder. Correct --data-from.")
    return _RECIPES[name](data_dir, data_from)


def _fetch_ett(data_dir: Path, data_from: Path | None) -> None:
    for name, sha256 in ETT_SHA256.items():
        if find_packed(name, data_dir):
            continue
        remedy = f"Get it from {ETT_URL}/{name}, put it in FOLDER/ett, and pass --data-from FOLDER."
        if data_from is None:
            download(f"{ETT_URL}/{name}", sha256, data_dir / name, remedy)
        elif source := find_packed(name, data_from / "ett", data_from):
            copy_into(source, data_dir)
        else:
            raise InputError(f"{data_from}: has no ett/{name}. {remedy}")


def _fetch_adaln(data_dir: Path, data_from: Path | None) -> None:
    _fetch_ett(data_dir, data_from)
    if not (data_dir / "meter.csv").exists():
        write_whole(data_dir / "meter.csv", write_power_meter)


def _fetch_london(data_dir: Path, data_from: Path | None) -> str:
    note = _fetch_london_readings(data_dir, data_from)
    return f"{note} {lay_out_groups(data_dir, data_from)}".strip()


def _fetch_london_readings(data_dir: Path, data_from: Path | None) -> str:
    folder = data_dir / "london"
    note = "Using a slice of Low Carbon London: about 1,000 households, January to March 2013."
    if find_packed(_LONDON_SLICE, folder):
        return note
    target = folder / f"{_LONDON_SLICE}.gz"
    return f"{note} {_take_from_london(target, write_day_rows, data_from)}".strip()


def _fetch_london_home(data_dir: Path, data_from: Path | None) -> str | None:
    if find_packed(_HOME_FILE, data_dir):
        return None
    return _take_from_london(data_dir / f"{_HOME_FILE}.gz", write_home, data_from) or None


def _take_from_london(
    target: Path, extract: Callable[[Path, Path], None], data_from: Path | None
) -> str:
    """Copy a ready-made part of the archive, or else `extract` it. Return any note."""
    name = target.name.removesuffix(".gz")
    remedy = (
        f"Get {_LONDON_ARCHIVE!r} (800 MB) from {LONDON_PAGE}, put it in "
        "FOLDER/london_smart_meters, and pass --data-from FOLDER."
    )
    if data_from is None:
        # The archive is outside data/, which DVC would copy, and outlives a failed conversion.
        archive = cache_folder() / _LONDON_ARCHIVE
        download(LONDON_URL, LONDON_SHA256, archive, remedy)
        write_whole(target, partial(extract, archive))
        return f"The whole archive is kept at {archive}, and may be deleted."
    places = (data_from / "london_smart_meters", data_from)
    if source := find_packed(name, *places):
        copy_into(source, target.parent)
    elif local := find_packed(_LONDON_ARCHIVE, *places):
        write_whole(target, partial(extract, local))
    else:
        raise InputError(f"{data_from}: has no london_smart_meters/{name}. {remedy}")
    return ""


def _fetch_nothing(data_dir: Path, data_from: Path | None) -> None:
    """DVC needs something to track."""
    data_dir.mkdir(parents=True, exist_ok=True)
    (data_dir / "README.md").write_text("This recipe simulates its data from params.yaml.\n")


_RECIPES: dict[str, Callable[[Path, Path | None], str | None]] = {
    "ett": _fetch_ett,
    "adaln-london": _fetch_london_home,
    "adaln": _fetch_adaln,
    "london": _fetch_london,
    "mnist": partial(fetch_idx, "mnist"),
    "fashion-mnist": fetch_fashion,
    "cifar10": fetch_cifar,
    "dart40": fetch_dart40,
    "two-patch": _fetch_nothing,
    **{name: partial(fetch_corpus, name) for name in CORPORA},
}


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


def write_home(archive: Path, target: Path) -> None:
    """Write the readings of one household under the archive's column names, gzipped."""
    parts: list[pl.DataFrame] = []
    for readings in _scan(archive):
        part = readings.filter(pl.col("unit").cast(pl.String) == HOME)
        if part.height:
            parts.append(part.select("time", "value_0"))
        elif parts:  # a household's rows lie together
            break
    if not parts:
        raise InputError(f"{archive}: has no readings of {HOME}. Download it again.")
    table = pl.concat(parts).rename({"time": "DateTime", "value_0": _RELEASE.values[0]})
    text = table.write_csv(datetime_format="%Y-%m-%d %H:%M:%S")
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


def _scan(archive: Path) -> Iterator[pl.DataFrame]:
    scanned = scan_readings(
        [archive], SeriesSpec(_RELEASE), FormatEvidence(), Counter(), Roster(_RELEASE)
    )
    return (readings for _, readings in scanned)


def _first_households(archive: Path) -> pl.DataFrame:
    time = pl.col("time")
    parts: list[pl.DataFrame] = []
    seen: dict[str, None] = {}
    for readings in _scan(archive):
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
