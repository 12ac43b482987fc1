"""One person is one unit, and row numbers decide nothing, in every kind of data."""

import csv

import numpy as np
import polars as pl
import pytest
from ruamel.yaml import YAML

from dplib.data.ids import are_totals, folded_ids
from dplib.data.kinds import parse_dataset, reader_of
from dplib.data.series.ingest import read_with_zones
from dplib.data.table.reader import wanted_inputs
from dplib.errors import InputError
from dplib.workloads.common.applying import own_columns, with_overrides
from dplib.workspace.proposal import propose
from tests.support.readers import digests_of, ingest, splits_of

KINDS = ["long", "by day", "wide", "text", "table", "images"]
SERIES = {"kind": "series", "time": "time", "values": "kwh"}
TABLE = {"kind": "table", "numbers": {"kwh": [0, 9]}, "label": "label", "classes": ["a", "b"]}
CLOCKS = [f"{hour:02}:00" for hour in range(24)]


def write(path, *rows):
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return str(path)


def declare(**keys):
    return parse_dataset({"public": True, **keys}, source="the test")


@pytest.fixture
def export(tmp_path):
    """A data set of any kind, with one row or column for each id."""

    def export(kind, ids, **keys):
        path, rows = tmp_path / "export.csv", [*enumerate(ids)]
        if kind == "long":
            write(path, ["who", "time", "kwh"], *([i, f"2024-01-01 {n:02}:00", 1] for n, i in rows))
        elif kind == "by day":
            days = ([i, f"2024-01-{n + 1:02}", *[1] * 24] for n, i in rows)
            write(path, ["who", "time", *CLOCKS], *days)
        elif kind == "wide":
            write(path, ["time", *ids], ["2024-01-01 00:00", *[1] * len(ids)])
            keys["layout"] = "column-per-unit"
        else:
            records = ([i, f"x.npz/{n}", 1, "a"] for n, i in rows)
            write(path, ["who", "file", "kwh", "label"], *records)
        if kind == "images":
            np.savez(tmp_path / "x.npz", images=np.zeros((len(ids), 2, 2), np.uint8))
            keys |= {"labels": str(path), "shape": [2, 2], "classes": ["a", "b"]}
            path = tmp_path / "x.npz"
        text = {"kind": "text", "input": "file", "target": "label"}
        own = {"text": text, "table": TABLE, "images": {"kind": "images"}}.get(kind, SERIES)
        return declare(path=str(path), unit="who", **own, **keys)

    return export


def units(dataset):
    return {*ingest(dataset)[0]["unit"]}


def refused(dataset):
    with pytest.raises(InputError) as error:
        units(dataset)
    return error.value


def refusal(dataset):
    return str(refused(dataset)).replace(dataset.path.rpartition("/")[0], "")


def test_spellings_of_one_id_fold_to_it_and_other_ids_stay_apart():
    ways = {
        "4100": ["004100", "4100.0", "4100,00", "4.1e+03", "41E2", "'4100", '="04100"', "4,100"],
        "MAC7": ["mac7", "Mac7", "'mac7", "\uff2dAC7"],
        "7.1": ["7.10", "07.1"],
        "0": ["000", "0.0"],
        "871680000000000011": ["0871680000000000011"],
    }
    for id, spellings in ways.items():
        assert folded_ids(pl.Series([id, *spellings])).to_list() == [id] * (1 + len(spellings))
    apart = ["1", "10", "-1", "1.5", "15", "A01", "A1", "1E999", "O'NEIL", "1.2.3", "1-0"]
    assert folded_ids(pl.Series(apart)).to_list() == apart


@pytest.mark.parametrize("kind", KINDS)
def test_similar_ids_are_refused_until_a_key_says_whose_they_are(export, kind):
    for one, other, cause in [
        ("4100", "004100", "leading zeros"),
        ("zq41", "ZQ41", "letter case"),
        ("4100", "4100.0", "its number"),
        ("4100000", "41e5", "its number"),
        ("4100", "'4100", "quoting"),
        ("4100", '="4100"', "quoting"),
    ]:
        dataset = export(kind, [one, "9", other])
        assert refused(dataset).remedies == {"similar_ids": ["same", "different"]}
        said = refusal(dataset)
        assert "`similar_ids: same`" in said
        assert "`similar_ids: different`" in said
        assert cause in said
        assert "41" not in said
        assert said.count("export.csv, ") == 2
    ids = ["4100", "9", "004100", '="4100"']
    assert units(export(kind, ids, similar_ids="different")) == {*ids}
    assert units(export(kind, ids, similar_ids="same")) == {"4100", "9"}
    assert units(export(kind, ids[1:3], similar_ids="same")) == {"4100", "9"}  # whoever is there
    assert units(export(kind, ["007", "a", "1e+05"])) == {"007", "a", "1e+05"}  # so digests stay


@pytest.mark.parametrize("kind", KINDS)
def test_totals_and_missing_ids_are_nobody(export, kind):
    assert "total" in refusal(export(kind, ["1", "Grand Total"]))
    if kind != "wide":  # which has `other_columns` for them
        ids = ["1", "Total", "mean_joe"]
        assert "keep" in refused(export(kind, ids)).remedies["total_ids"]
        assert units(export(kind, ids, total_ids="skip")) == {"1"}
        assert units(export(kind, ids, total_ids="keep")) == {"1", "mean_joe"}
    ids = ["NA", "1", "NULL", "#REF!", "Inf"]
    assert "skip" in refused(export(kind, ids)).remedies["missing_ids"]
    assert units(export(kind, ids, missing_ids="skip")) == {"1"}
    assert units(export(kind, ids, missing_ids="keep")) == {*ids}


@pytest.mark.parametrize("ids", [["1010", "1.010"], ["7,000", "7"]])
def test_an_id_that_reads_as_two_numbers_is_not_parted_from_either(export, ids):
    assert "thousands" in refusal(export("table", ids, similar_ids="same"))
    assert units(export("table", ids, similar_ids="different")) == {*ids}


def test_a_code_or_an_address_is_no_total():
    totals = ["Total:", "1001 Total", "TotalFeeder1", "SUM", "Gesamtverbrauch", "sub_total"]
    people = ["x7SumQ9kAvgZ", "aSumXq", "total@example.org", "Sumner", "Summer St 4"]
    assert are_totals(pl.Series(totals + people)).to_list() == [True] * 6 + [False] * 5


@pytest.mark.parametrize("kind", KINDS)
def test_a_short_exponent_is_exact_among_ids_that_are_written_in_full(export, kind):
    assert len(units(export(kind, ["1.5e+07", "14999999"]))) == 2
    assert "similar_ids" in refusal(export(kind, ["1.5e+07", "15000000"]))
    for rounded, other in [
        ("1.5e+07", "1499999"),
        ("1.50E+07", "14999999"),
        ("1.50001e+07", "14999999"),
        ("1.5E+11", "149999999999"),
    ]:
        assert "rounded" in refusal(export(kind, [rounded, other], similar_ids="same"))


def test_meters_that_pandas_wrote_as_floats_in_one_month_stay_the_same_meters(tmp_path):
    def month(number, suffix):
        meters = range(1001, 1101)
        rows = ([f"{i}{suffix}", f"2024-0{number}-01 0{h}:00", 1] for i in meters for h in range(4))
        write(tmp_path / f"data/{number}.csv", ["who", "time", "kwh"], *rows)

    def digests(**keys):
        dataset = declare(path=str(tmp_path / "data"), unit="who", **SERIES, **keys)
        table, figures = ingest(dataset)
        assert figures["units"] == 100
        return digests_of(dataset, table)

    month(1, "")
    month(2, "")
    clean = digests()
    month(2, ".0")
    with pytest.raises(InputError, match=r"2\.csv, line 2, .* from that at .*1\.csv, line 2,"):
        digests()
    assert digests(similar_ids="same") == clean
    short = ["1.1e+03", "2024-03-01 00:00", 1]
    write(tmp_path / "data/3.csv", ["who", "time", "kwh"], short, [1001, *short[1:]])
    digests(similar_ids="same")
    write(tmp_path / "data/4.csv", ["who", "time", "kwh"], short)
    with pytest.raises(
        InputError, match=r"4\.csv.* rounded"
    ):  # another file's ids vouch for nothing
        digests(similar_ids="same")


def test_the_ledger_knows_readings_again_whose_ids_the_key_rewrites(tmp_path):
    rows = ([f"m{i}", f"2024-01-01 {h:02}:00", h * i] for i in (1, 2) for h in range(24))
    path = write(tmp_path / "homes.csv", ["who", "time", "kwh"], *rows)

    def marks(**keys):
        dataset = declare(path=path, unit="who", **SERIES, **keys)
        found = reader_of(dataset).ingest(dataset, tmp_path / "table.parquet").identity
        return {mark for mark in found if mark.startswith("week:")}

    assert set() < marks() < marks(similar_ids="same")


@pytest.mark.parametrize("kind", ["long", "table"])
def test_a_group_file_spells_ids_as_the_data_does(export, tmp_path, kind):
    groups = write(tmp_path / "groups.csv", ["who", "area"], ["7", "north"], ["Total", "all"])
    keys = {"group": "area", "group_path": groups}
    assert "groups.csv, line 2" in refusal(export(kind, ["007"], **keys))
    for way, group in (("same", "north"), ("different", "")):
        dataset = export(kind, ["007"], similar_ids=way, **keys)
        assert ingest(dataset)[0]["group:area"].to_list() == [group]


def test_a_test_file_spells_ids_as_the_training_file_does(export, tmp_path):
    test = write(tmp_path / "test.csv", ["who", "kwh", "label"], ["7", 1, "a"])
    assert "test.csv, line 2" in refusal(export("table", ["007"], test_path=test))


def test_files_for_a_release_are_read_by_the_same_rules_and_keep_their_ids(export):
    dataset = export("long", ["007", "7"], similar_ids="same")
    assert "similar_ids" in dataset.model_dump()
    assert "similar_ids" not in dataset.format.model_dump()  # which a release has
    with with_overrides(dataset.format, {"similar_ids": "same"}) as format:
        assert read_with_zones(dataset.path, format)[0]["unit"].to_list() == ["007", "007"]
    dataset = export("table", ["007", "7"])
    with pytest.raises(InputError, match="--set similar_ids=same"):  # noqa: SIM117
        with with_overrides(dataset.format, {}) as format:
            own_columns(dataset.path, wanted_inputs(format), format, [])


def survey(path, counter, without=None):
    """Categories alone, in an export that numbers whichever rows it has."""
    answers = [["xyz"[n % 3], "ab"[n % 2], f"town {n * 7 % 23}"] for n in range(60) if n != without]
    rows = ([number, *row] for number, row in enumerate(answers, 1))
    return write(path, [counter, "ward", "label", "town"], *rows)


WARDS = TABLE | {"numbers": {}, "categories": {"ward": ["x", "y", "z"]}}


@pytest.mark.parametrize("counter", ["row", "Row No", "index", "", "id", "Lfd", "#", "No", "Nr"])
def test_removing_a_numbered_row_moves_and_renames_no_other(tmp_path, counter):
    def records(without, **keys):
        dataset = declare(path=survey(tmp_path / "s.csv", counter, without), **WARDS, **keys)
        splits = splits_of(dataset)
        return {(side, *row) for side, table in splits.items() for row in table.rows()}

    keys = {"row_numbers": counter} if counter in ("id", "Lfd", "#", "No", "Nr") else {}
    if keys:
        with pytest.raises(InputError, match="`row_numbers: ") as error:
            records(None)
        assert YAML(typ="safe").load(str(error.value).split("`")[1]) == keys  # as it is pasted
    everyone, others = records(None, **keys), records(3, **keys)
    assert others < everyone
    assert len(everyone - others) == 1


def test_row_numbers_are_neither_the_unit_nor_an_input(tmp_path):
    path = survey(tmp_path / "s.csv", "row")
    assert "only numbers the rows" in refusal(declare(path=path, unit="row", **WARDS))
    assert "`numbers`" in refusal(declare(path=path, **WARDS | {"numbers": {"row": [0, 99]}}))


def test_init_asks_about_an_id_that_counts_the_rows(tmp_path):
    path = survey(tmp_path / "s.csv", "id")
    with pytest.raises(InputError, match=r"(?s)runs from 1.*--unit id.*--unit none"):
        propose(path, {})
    assert propose(path, {"unit": "id"}).get("unit") == "id"
    draft = propose(path, {}, lambda question, choices: "none")
    assert (draft.get("unit"), draft.get("row_numbers")) == (None, ["id"])


def test_init_asks_whether_similar_ids_are_the_same(tmp_path):
    rows = ([f"{'cC'[n % 2]}{n // 2 * 37}", n * 7 % 40, "ab"[n % 2]] for n in range(120))
    path = write(tmp_path / "bills.csv", ["customer", "kwh", "label"], *rows)
    asked = []
    draft = propose(path, {}, lambda question, choices: asked.append(choices) or "same")
    assert asked == [["same", "different"]]
    assert draft.trial()["units"] == 60
