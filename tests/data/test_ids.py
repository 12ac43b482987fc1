"""Ids that a float has rounded, and columns that sum other units, are refused."""

import polars as pl
import pytest
from xlsxwriter import Workbook

from dplib.data.ids import are_rounded, is_summary
from dplib.data.kinds import parse_dataset, reader_of
from dplib.errors import InputError

KINDS = {
    "series": {"time": "time", "values": "kwh"},
    "text": {"input": "note", "target": "time"},
    "table": {"numbers": {"kwh": [0, 9]}, "label": "note", "classes": ["a", "b"]},
}


def test_only_ids_that_may_have_lost_digits_are_rounded():
    rounded = ["8.71680E+17", "8,7168E+17", "1E+12", "1.23457e+06", "9007199254740994.0", "8.7e17"]
    whole = ["12E3", "1E5", "1e+05", "1.20000e+01", "871680000000000011", "7.1", "A1.5E+17", None]
    assert are_rounded(pl.Series(rounded + whole)).to_list() == [True] * 6 + [False] * 8


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_every_reader_refuses_a_rounded_id(tmp_path, kind, suffix):
    path = tmp_path / f"export.{suffix}"
    keys = {"kind": kind, "path": str(path), "unit": "id", "public": True, **KINDS[kind]}
    dataset = parse_dataset(keys, source="the test")

    def units(*ids, dtype=None):
        ids = pl.Series(ids, dtype=dtype)
        table = pl.DataFrame({"id": ids, "time": "2024-03-11 00:00", "kwh": 1, "note": ["a", "b"]})
        if suffix == "xlsx":
            with Workbook(path) as book:
                table.write_excel(book)
        else:
            getattr(table, f"write_{suffix}")(path)
        return reader_of(dataset).inspect(dataset, None)["units"]

    assert units("12E3", "13E3") == units(7.0, 1e14) == 2
    with pytest.raises(InputError, match=r"(line 3|row [23]), column 'id': .* rounded") as error:
        units(7.0, 8.7168e17)
    assert "7168" not in str(error.value).replace(str(path), "")
    if suffix == "parquet":
        assert units(7.0, 2.0**24 - 1, dtype=pl.Float32) == 2
        with pytest.raises(InputError, match=r"row 2, column 'id': .* rounded"):
            units(7.0, 20_000_001.0, dtype=pl.Float32)


def test_totals_are_known_by_a_word_of_their_name():
    sums = ["TotalFeeder1", "Avg", "Gesamtverbrauch", "kWhSum", "SUM2", "Tagessumme", "sub_total"]
    assert all(map(is_summary, sums))
    assert not any(map(is_summary, ["Summer St 4", "Sumner", "Meaney", "Consumer7", "MAC000002"]))
