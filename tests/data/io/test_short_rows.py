"""A row that lost a cell is refused, and one that only leaves off empty cells is read."""

import pytest

from dplib.data.io.formats import delimited
from dplib.errors import InputError
from dplib.workspace.proposal import propose
from tests.support.readers import read_text


def readings(*extra, header="id,time,kwh,cost", end=",9", at=10):
    rows = [f"home,2024-01-15 {hour:02}:00,1{end}" for hour in range(20)]
    return "\n".join([header, *rows[:at], *extra, *rows[at:]]) + "\n"


def test_init_refuses_a_table_with_a_shifted_row(tmp_path):
    rows = [f"{'yes' if n % 2 else 'no'},{20 + n},{n % 7},{n % 5}" for n in range(40)]
    rows[5] = "yes,3,2"
    (path := tmp_path / "a.csv").write_text("\n".join(["outcome,age,pulse,visits", *rows]))
    with pytest.raises(InputError, match="line 7: has 3 cells, and should have 4"):
        propose(str(path), {})


@pytest.mark.parametrize("last", ["c,x\nd,e,f\n", "c,x", "a text that is cu"])
def test_a_short_record_of_texts_is_refused_even_if_empty_ones_are_skipped(texts, last):
    with pytest.raises(InputError, match=r"line 3: has \d cells, and should have 3"):
        read_text(texts(f"facts,note,source\na,b,x\n{last}", empty="skip"))


def test_texts_may_leave_off_a_column_that_is_mostly_empty_and_end_in_a_footer(texts):
    content = "facts,note,source,\na,b,x\n" + "c,d\n" * 3 + "(4 rows)\n"
    table, counts = read_text(texts(content, empty="skip"))
    assert (table["target"].to_list(), counts["empty_records"]) == ([*"bddd"], 1)


@pytest.mark.parametrize("size", [50, 10**6])
@pytest.mark.parametrize("quote", ["", '"'])
@pytest.mark.parametrize("row", ["home,2024-01-16 00:00,9", "home,1,9", "home,2024-01-1", "home"])
def test_a_short_reading_is_refused(read, monkeypatch, size, quote, row):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", size)
    with pytest.raises(InputError, match=r"line 12(: has \d cells|, column 'time')"):
        read(readings(row).replace("home", f"{quote}home{quote}"))


@pytest.mark.parametrize(
    "content",
    [
        readings("Total,20", "Exported on 2024-02-01 10:00", "Rows,20", "-----", "", at=20),
        readings("home,2024-01-15 00:00,1,9", end=""),
        readings("home,2024-01-15 00:00,1", header="id,time,kwh,quality", end=",good"),
        readings("home,2024-01-15 00:00,1,9", end=","),
        readings(header="id,time,kwh,,", end=""),
    ],
    ids=["footers", "usually left off", "unused words", "empty cells", "header"],
)
def test_readings_that_cannot_be_shifted_are_read(read, content):
    assert read(content)[0]["value_0"].to_list() == [1] * 20


def test_a_short_row_never_gives_a_meter_its_neighbours_reading(read):
    rows = "time,a,b,c\n2024-01-15 00:00,1,2,3\n2024-01-15 01:00,2,3\n"
    with pytest.raises(InputError, match="line 3: has 3 cells"):
        read(rows, layout="column-per-unit", unit="meter")
