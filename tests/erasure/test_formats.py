"""A file that has been erased from is the file that its writer would have made without the unit."""

import bz2
import gzip
import io
import json
import lzma
import re
import tarfile
import warnings
import zipfile
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from python_calamine import CalamineWorkbook

from tests.erasure.workspaces import (
    BILLS,
    EVERYONE,
    GONE,
    HOMES,
    IMAGES,
    NOTES,
    STAY,
    TIMES,
    WIDE,
    bills,
    holders,
    labels,
    readings,
    unpacked,
    wide,
    workbook,
    zipped,
)

NEM12 = HOMES | {"time": "start_time", "values": ["value"]}
ERASE = ("erase", "main", "--unit", GONE, "--yes")


def day_rows(units):
    header = ",".join(["meter,time", *(f"{hour:02}:00" for hour in range(24))])
    return "\n".join([header, *(f"{unit},2024-01-01{',0.5' * 24}" for unit in units)]) + "\n"


def letters(units):
    rows = (f'{unit},"Dear all,\r\n\r\nsay ""{unit}""\r\nBye",yes\r\n' for unit in units)
    return "".join(["customer,note,paid\r\n", *rows])


def objects(units):
    return [{"customer": unit, "age": 40.0, "paid": "yes", "note": "{é}"} for unit in units]


def wide_objects(units):
    return "".join(json.dumps({"time": time} | dict.fromkeys(units, 0.5)) + "\n" for time in TIMES)


def nem12(units):
    day = f"300,20240101{',0.5' * 48},V,,,,\n400,1,48,A,,\n500,O,S01,20240101,\n"
    blocks = (f"200,{unit},E1,1,E1,N1,{unit}-serial,kWh,30,\n{day}" for unit in units)
    return "".join(["100,NEM12,202401020000,A,B\n", *blocks, "900\n"])


def arff(units):
    header = f"@relation r\n@attribute customer {{{','.join(units)}}}\n@attribute age numeric\n"
    return header + "@attribute paid {no,yes}\n@data\n" + bills(units).partition("\n")[2]


def without_header(units):
    return "\ufeff" + bills(sorted(units, reverse=True)).partition("\n")[2]


TEXTS = {
    "long": ("a.csv", HOMES, readings),
    "crlf under a title": ("a.csv", HOMES, lambda u: "Export\r\n\r\n" + readings(u, "\r\n")),
    "cr": ("a.csv", HOMES, lambda u: readings(u, "\r")),
    "joined files": ("a.csv", HOMES, lambda u: readings(u) + "\n" + readings(u)),
    "utf-16": ("a.csv", HOMES, lambda u: ("\ufeff" + readings(u)).encode("utf-16-be")),
    "cp1252": (
        "a.csv",
        HOMES | {"encoding": "cp1252"},
        lambda u: b"Z\xe4hler\n" + readings(u).encode(),
    ),
    "skipped by where": ("a.csv", BILLS | {"where": {"paid": "no"}}, bills),
    "rows of nobody": ("a.csv", HOMES, lambda u: readings(["", *{*u} - {*STAY}])),
    "day rows": ("a.csv", HOMES, day_rows),
    "wide": ("a.csv", WIDE, wide),
    "wide, quoted": ("a.csv", WIDE, lambda u: wide(u, ";", '"')),
    "wide, tabs": ("a.tsv", WIDE, lambda u: wide(u, "\t")),
    "wide json": ("a.jsonl", WIDE, wide_objects),
    "cells of several lines": ("a.csv", NOTES, letters),
    "no header": ("a.data", BILLS | {"columns": ["customer", "age", "paid"]}, without_header),
    "json lines": ("a.jsonl", BILLS, lambda u: "".join(json.dumps(o) + "\n" for o in objects(u))),
    "json": ("a.json", BILLS, lambda u: json.dumps(objects(u), indent=2, ensure_ascii=False)),
    "json, last": ("a.json", BILLS, lambda u: json.dumps(objects(sorted(u)))),
    "nem12": ("a.csv", NEM12, nem12),
    "arff": ("a.arff", BILLS, arff),
    "gz": ("a.csv.gz", HOMES, lambda u: gzip.compress(readings(u).encode())),
    "xz": ("a.csv.xz", BILLS, lambda u: lzma.compress(bills(u).encode())),
    "bz2": ("a.csv.bz2", WIDE, lambda u: bz2.compress(wide(u).encode())),
    "zip": (
        "a.zip",
        HOMES,
        lambda u: zipped(
            {"README": "Hello", "ids_mapping.csv": "ward_id,description\n1,North\n"}
            | {"all.csv.gz": gzip.compress(readings(u).encode())}
            | {f"each/{unit}.csv": readings([unit]) for unit in u}
        ),
    ),
}


@pytest.mark.parametrize(("name", "keys", "write"), TEXTS.values(), ids=TEXTS)
def test_every_other_row_keeps_its_bytes(name, keys, write, workspace, dplib):
    folder = workspace({f"data/{name}": write(EVERYONE)}, keys)
    (file := folder / "data" / name).chmod(0o440)
    printed, expected = dplib(*ERASE), write(STAY)
    expected = expected.encode() if isinstance(expected, str) else expected
    assert unpacked(file.read_bytes()) == unpacked(expected)
    assert (holders(folder), file.stat().st_mode & 0o777) == ([], 0o440)
    assert GONE not in printed


def test_parquet_keeps_its_types_and_loses_the_id_from_categories_and_metadata(workspace, dplib):
    table = pl.read_csv(readings(EVERYONE).encode(), try_parse_dates=True)
    folder = workspace({"data/keep": ""}, path="data/*.parquet")
    table.write_parquet("data/plain.parquet", row_group_size=2)
    table.cast({"meter": pl.Enum(EVERYONE)}).write_parquet("data/enum.parquet")
    pd.read_csv(io.StringIO(readings(EVERYONE)), dtype={"meter": "category"}).to_parquet(
        "data/pandas.parquet"
    )
    dplib(*ERASE)
    kept = table.filter(pl.col("meter") != GONE)
    assert pl.read_parquet("data/plain.parquet").equals(kept)
    assert pl.read_parquet("data/enum.parquet").cast({"meter": pl.String}).equals(kept)
    assert [*pd.read_parquet("data/pandas.parquet")["meter"].cat.categories] == STAY
    assert holders(folder) == []

    workspace({}, WIDE, path="data/wide.pq")
    pd.read_csv(io.StringIO(wide(EVERYONE)), index_col="time").to_parquet("data/wide.pq")
    dplib("erase", "main", "--yes")
    expected = pd.read_csv(io.StringIO(wide(STAY)), index_col="time")
    assert pd.read_parquet("data/wide.pq").equals(expected)
    assert holders(folder) == []


@pytest.mark.parametrize(("keys", "write"), [(HOMES, readings), (WIDE, wide)], ids=["long", "wide"])
def test_a_workbook_loses_the_cells_in_every_sheet(keys, write, workspace, dplib):
    def cells(source):
        book = CalamineWorkbook.from_filelike(source)
        rows = (row for at in range(2) for row in book.get_sheet_by_index(at).to_python())
        return [[*filter(None, row)] for row in rows if any(row)]

    folder = workspace({"data/a.xlsx": workbook(write(EVERYONE))}, keys)
    dplib(*ERASE)
    content = Path("data/a.xlsx").read_bytes()
    assert cells(io.BytesIO(content)) == cells(io.BytesIO(workbook(write(STAY))))
    assert holders(folder) == []
    assert json.loads(dplib("inspect", "main", "--json"))["units"] == 2


def test_a_file_that_cannot_be_rewritten_or_searched_is_named_and_left(workspace, dplib):
    stuck = {
        "data/all/a.xlsx": workbook(readings(EVERYONE), formula=True),
        "data/all/b.csv.gz": gzip.compress(readings(EVERYONE).encode())[:-20],
    }
    folder = workspace(stuck | {"data/all/c.csv": readings(EVERYONE)}, path="data/all")
    printed = dplib(*ERASE, fails=True)
    for name, content in stuck.items():
        assert f"{name} is not changed" in printed
        assert (folder / name).read_bytes() == content
    assert (folder / "data/all/c.csv").read_text() == readings(STAY)


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_a_title_that_names_the_column_of_ids_is_not_taken_for_the_header(name, workspace, dplib):
    def export(rows):
        text = "".join(["Sorted by,customer,\ncustomer,age,paid\n", *rows])
        return workbook(text) if name.endswith("xlsx") else text

    workspace({f"data/{name}": export(["1,42,yes\n", "2,42,no\n", "42,30,no\n"])}, BILLS)
    dplib("erase", "main", "--unit", "42", "--yes")
    if name.endswith("xlsx"):
        rows = CalamineWorkbook.from_path("data/a.xlsx").get_sheet_by_index(1).to_python()
        assert rows[-2:] == [["1", "42", "yes"], ["2", "42", "no"]]
    else:
        assert Path("data/a.csv").read_text() == export(["1,42,yes\n", "2,42,no\n"])


def with_two_members_of_one_name():
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        archive.writestr("a.csv", bills(["1", "2", "3"]))
        archive.writestr("a.csv", bills(["4", "42", "5"]))
    return packed.getvalue()


def with_unusual_xml():
    parts = zipfile.ZipFile(io.BytesIO(workbook(bills(["1", "42", "3"]))))
    texts = {name: parts.read(name).decode() for name in parts.namelist()}
    return zipped({name: re.sub('(r="D\\d") t="s"', r"\1 t='s'", x) for name, x in texts.items()})


def with_int96(last):
    table = pl.read_csv(bills(["1", "42"]).encode()).to_arrow()
    table = table.append_column("until", pa.array([last] * 2, pa.timestamp("us")))
    pq.write_table(table, packed := io.BytesIO(), use_deprecated_int96_timestamps=True)
    return packed.getvalue()


RISKY = {
    "units in another order below": ("a.csv", WIDE, lambda: wide(["1", "42"]) + wide(["42", "1"])),
    "ids in another column below": (
        "a.csv",
        BILLS,
        lambda: bills(["1", "42"]) + "age,customer,paid\n42,2,no\n",
    ),
    "a row that lacks a cell": (
        "a.csv",
        WIDE,
        lambda: wide(["1", "42", "3"]) + "2024-01-02 00:00,0.4,0.3\r\n",
    ),
    "a stray quote": (
        "a.csv",
        WIDE | {"other_columns": ["note"]},
        lambda: "time,note,42,1\n" + "".join(f'{t}, "{t[-4]}"" pipe,0.4,0.1\n' for t in TIMES),
    ),
    "two members of one name": ("a.zip", BILLS, with_two_members_of_one_name),
    "unusual xml": ("a.xlsx", BILLS, with_unusual_xml),
    "a time beyond nanoseconds": ("a.parquet", BILLS, lambda: with_int96(datetime(9999, 12, 31))),
}


@pytest.mark.parametrize(("name", "keys", "write"), RISKY.values(), ids=RISKY)
def test_a_file_stays_if_a_cut_would_alter_another_units_data(name, keys, write, workspace, dplib):
    file = workspace({f"data/{name}": write()}, keys) / "data" / name
    before = file.read_bytes()
    assert f"{name} is not changed" in dplib("erase", "main", "--unit", "42", "--yes", fails=True)
    assert file.read_bytes() == before


def test_parquet_keeps_the_times_that_spark_writes(workspace, dplib):
    workspace({"data/a.parquet": with_int96(born := datetime(1950, 3, 4, 5, 6, 7, 8))}, BILLS)
    dplib("erase", "main", "--unit", "42", "--yes")
    assert pl.read_parquet("data/a.parquet")["until"].to_list() == [born]


@pytest.mark.parametrize(
    ("layout", "names"),
    [
        ("file-per-unit", ["{}.csv", "{} (1).csv", "._{}.csv"]),
        ("folder-per-unit", ["{}/a.csv", "{}/contract.pdf"]),
    ],
)
def test_a_units_own_files_are_deleted_and_skipped_when_they_return(
    layout, names, workspace, dplib
):
    def files(units):
        own = "".join(["time,kwh\n", *(f"{time},0.5\n" for time in TIMES)])
        return {name.format(unit): own for unit in units for name in names}

    on_disk = {f"data/all/{name}": own for name, own in files(EVERYONE).items()}
    packed = {"data/all/old.zip": zipped(files(EVERYONE))}
    folder = workspace(on_disk | packed, path="data/all", layout=layout, similar_ids="same")
    assert GONE not in dplib(*ERASE)
    assert holders(folder) == []
    assert all((folder / "data/all" / name).is_file() for name in files(STAY))
    assert unpacked((folder / "data/all/old.zip").read_bytes()) == unpacked(zipped(files(STAY)))
    (folder / "data/all/old.zip").unlink()
    workspace(on_disk, path="data/all", layout=layout, similar_ids="same")
    assert json.loads(dplib("inspect", "main", "--json"))["units"] == 2


def picture(shade):
    Image.new("L", (4, 4), shade).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def test_images_go_with_their_rows_of_labels(workspace, dplib):
    owners = {f"{number}.png": unit for number, unit in enumerate(EVERYONE * 2)}
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for number in (3, 4, 5):
            (entry := tarfile.TarInfo(f"test/{number}.png")).size = len(picture(number))
            archive.addfile(entry, io.BytesIO(picture(number)))
    files = {f"data/train/{number}.png": picture(number) for number in range(3)}
    files |= {"data/all.tar.gz": packed.getvalue(), "data/labels.csv": labels(owners)}
    folder = workspace(files, IMAGES, path="data/train", test_path="data/all.tar.gz/test")
    dplib(*ERASE)
    assert sorted(file.name for file in folder.glob("data/train/*")) == ["0.png", "2.png"]
    with tarfile.open("data/all.tar.gz") as archive:
        left = {each.name: archive.extractfile(each).read() for each in archive}
    assert left == {f"test/{number}.png": picture(number) for number in (3, 5)}
    assert holders(folder) == []
    assert json.loads(dplib("inspect", "main", "--json"))["rows"] == 4


def test_among_images_to_predict_only_a_copy_goes_and_not_a_namesake(workspace, dplib):
    files = {f"data/train/{number}.png": picture(number) for number in range(3)}
    files |= {"data/new/copies/1.png": picture(1), "data/new/strangers/1.png": picture(9)}
    owners = {f"{number}.png": unit for number, unit in enumerate(EVERYONE)}
    folder = workspace(files | {"data/labels.csv": labels(owners)}, IMAGES, path="data/train")
    params = json.loads(Path("params.yaml").read_text())
    params["experiments"]["main"]["predict"] = {"path": "data/new"}
    Path("params.yaml").write_text(json.dumps(params))
    dplib(*ERASE)
    assert [*folder.glob("data/new/*/*")] == [folder / "data/new/strangers/1.png"]


def test_an_archive_stays_if_another_units_picture_is_a_link_to_one_that_goes(workspace, dplib):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for number in (0, 1):
            (entry := tarfile.TarInfo(f"{number}.png")).size = len(picture(number))
            archive.addfile(entry, io.BytesIO(picture(number)))
        (link := tarfile.TarInfo("2.png")).type, link.linkname = tarfile.LNKTYPE, "1.png"
        archive.addfile(link)
    owners = {f"{number}.png": unit for number, unit in enumerate(EVERYONE)}
    workspace({"data/all.tar": packed.getvalue(), "data/labels.csv": labels(owners)}, IMAGES)
    assert "data/all.tar is not changed" in dplib(*ERASE, fails=True)
    assert Path("data/all.tar").read_bytes() == packed.getvalue()


def test_an_array_of_several_units_images_stays_with_its_labels(workspace, dplib):
    np.savez(array := io.BytesIO(), images=np.zeros((3, 4, 4), np.uint8))
    table = labels({f"all.npz/{number}": unit for number, unit in enumerate(EVERYONE)})
    folder = workspace({"data/all.npz": array.getvalue(), "data/labels.csv": table}, IMAGES)
    assert "data/all.npz is not changed" in dplib(*ERASE, fails=True)
    assert (folder / "data/labels.csv").read_text() == table
    assert json.loads(dplib("inspect", "main", "--json"))["rows"] == 2
