import gzip
import io
import lzma
import re
import zipfile

import polars as pl
import pytest
from pydantic import ValidationError

from dplib.data.io.formats import delimited
from dplib.data.series.config import SeriesFormat
from dplib.errors import InputError

HEADER = "id,time,kwh\n"
ROW = "secret,2031-07-19 00:00,0.7391\n"
GOOD = HEADER + ROW
PRIVATE = re.compile("secret|2031|7391", re.IGNORECASE)


def zipped(**members):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return packed.getvalue()


def parquet(**columns):
    packed = io.BytesIO()
    pl.DataFrame({"id": ["secret"], "time": ["2031-07-19"], **columns}).write_parquet(packed)
    return packed.getvalue()


CASES = [
    ("a.csv", "", "is empty"),
    ("a.csv", "\n \n", "is empty"),
    ("a.csv", HEADER + ",,\n", "a header but no rows"),
    ("a.csv", ROW * 3, "no header has a column 'id'"),
    ("a.csv", "id_secret,2031-07-19,00:00,00:30,0.7391\n", "no header has a column 'id'"),
    ("a.csv", "time,id secret,secret\n2031-07-19,1,1\n", r"no column 'id' \(`unit`\)"),
    ("a.csv", "id,time,kw\n" + ROW, r"no column 'kwh' \(`values`\). Did you mean 'kw'"),
    ("a.csv", "id,time,energy\n" + ROW, "Choose from id, time, energy"),
    ("a.csv", "id,time,kwh" + ROW, "no column 'kwh'"),
    ("a.csv", "id,time,kwh,kwh\n" + ROW, "2 columns are named 'kwh'"),
    ("a.csv", GOOD + ROW.replace("7391", "7391 kWh"), "line 3, column 'kwh': is not a number"),
    ("a.csv", "Title\n\n" + GOOD + "\nsecret,2031-02-30,1\n", "line 6, column 'time': is not a"),
    ("a.csv", GOOD + "secret,2031-07-19 25:00,1\n", "line 3, column 'time': is not a date"),
    ("a.csv", GOOD + "secret,9999-07-19,1\n", "line 3, column 'time': is not a date"),
    ("a.csv", GOOD + "secret,1999-07-19,1\n", "column 'time': the date is over 5 years"),
    ("a.csv", GOOD + "secret,47391.5,1\n", "line 3, column 'time': is a spreadsheet's day"),
    ("a.csv", GOOD + "secret,,0.7391\n", "line 3, column 'time': the time is empty"),
    ("a.csv", GOOD + ROW.replace("secret", " "), "line 3, column 'id': the unit's id is empty"),
    ("a.csv", GOOD + "a b,2031-07-19,1\na\u00a0b,2031-07-19,1\n", "line 4, column 'id'.*spaces"),
    ("a.csv", GOOD + ROW.replace(".", ","), "line 3: has 4 cells, but the header has 3"),
    ("a.csv", GOOD + '"' + ROW + ROW, "line 3: a quoted cell is not closed"),
    ("a.csv", GOOD + '"a\nb",2031-07-19,1\nsecret,2031-07-19,x\n', "line 5, column 'kwh'"),
    ("a.csv", "id,time,0:00,12:00\nsecret,2031-07-19 05:00,1,2\n", "line 2.*no time of day"),
    ("a.csv", "id,time,0:00,00:00\nsecret,2031-07-19,1,2\n", "same time of day"),
    ("a.csv", "secret" * 2_000_000, "a line has over"),
    ("a.csv", GOOD.replace("secret", "secret\u00e9").encode("cp1252"), "not UTF-8"),
    ("a.csv", GOOD.encode("utf-16")[:-1], "Set `encoding"),
    ("a.csv.gz", gzip.compress(GOOD.encode())[:-12], "corrupt"),
    ("a.csv.gz", ROW, "corrupt"),
    ("a.csv.xz", lzma.compress(GOOD.encode())[:-30], "corrupt"),
    ("a.csv.bz2", ROW, "corrupt"),
    ("a.zip", zipped(a=GOOD)[:-10], "corrupt"),
    ("a.zip", zipped(a=GOOD).replace(b"7391", b"7392"), "corrupt"),
    ("a.zip", zipped(), "holds no data file"),
    ("a.zip", zipped(a=GOOD, b=HEADER), r"a\.zip/b: has a header but no rows"),
    ("a.parquet", GOOD, "corrupt"),
    ("a.parquet", parquet(kwh=[[0.7391]]), "column 'kwh': holds lists"),
    ("a.parquet", parquet(kwh=["secret"]), "row 1, column 'kwh': is not a number"),
    ("a.parquet", parquet(kwh=[True]), "row 1, column 'kwh': is not a number"),
    ("a.xlsx", GOOD, "save it as CSV"),
]


@pytest.mark.parametrize(("name", "content", "cause"), CASES, ids=[case[2] for case in CASES])
def test_bad_input_names_its_cause_and_quotes_nothing(read, tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause) as caught:
        read(content, name)
    message = str(caught.value).replace(str(tmp_path), "")
    assert name in message
    assert not PRIVATE.search(message)
    assert caught.value.__context__ is None
    assert caught.value.__cause__ is None


@pytest.mark.parametrize(
    ("path", "cause"),
    [("absent.csv", "no such file"), ("*.csv", "no such file"), (".", "holds no data file")],
)
def test_a_path_without_files_is_refused(read, tmp_path, path, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path / path)


def test_a_dangling_link_in_a_folder_is_not_passed_over(read, tmp_path):
    (tmp_path / "a.csv").write_text(GOOD)
    (tmp_path / "b.csv").symlink_to(tmp_path / "gone")
    with pytest.raises(InputError, match=r"b\.csv: cannot be read"):
        read(tmp_path)


@pytest.mark.parametrize("size", [1, 17, 50, 333])
def test_lines_are_counted_across_chunks(read, monkeypatch, size):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", size)
    with pytest.raises(InputError, match="line 22, column 'kwh'"):
        read(HEADER + ('"a\nb",2031-07-19,1\n\n' + ROW) * 5 + "a,2031-07-19,x\n")


@pytest.mark.parametrize(
    "keys", [{"interval": "2h"}, {"interval": "45min"}, {"unit": ""}, {"unit": "kwh"}]
)
def test_settings_that_contradict_each_other_are_refused(keys):
    with pytest.raises(ValidationError):
        SeriesFormat(time="time", values="kwh", **keys)
