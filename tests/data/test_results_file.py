import csv

import polars as pl

from dplib.data.io.export import write_table

GUARDED = [
    "=1+1",
    "+4930123",
    "-007",
    "-2+3",
    "@SUM(A1)",
    " =1",
    "\t1",
    "\uff1d1",
    "-12345678901234",
]
PLAIN = ["007", "-1", "-0.5", "a=b", '<b>"x", y</b>\nz', "'quoted"]


def test_no_cell_or_heading_of_a_csv_is_a_formula_and_parquet_is_exact(tmp_path):
    table = pl.DataFrame({"=name": GUARDED + PLAIN}).with_columns(figure=-1.5)
    write_table(table, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as file:
        names, figures = zip(*csv.reader(file), strict=True)
    assert [*names] == [f"'{text}" for text in ("=name", *GUARDED)] + PLAIN
    assert {*figures[1:]} == {"-1.5"}
    write_table(table, tmp_path / "out.parquet")
    assert pl.read_parquet(tmp_path / "out.parquet").equals(table)
