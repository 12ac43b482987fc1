import json

import pytest

from dplib.data.public.sources import fetch
from dplib.data.series.config import SeriesDataset
from dplib.data.series.reader import digest, validate_series
from dplib.errors import InputError
from tests.support.readers import read_own_series, read_text

IDS = ["007", "7", "8", "9"]
SIDE = "id,area,tariff\n007,North,flat\n7,South,\n8,North,None\n99,South,timed\n"
EXPECTED = [("007", "North", "flat"), ("7", "South", ""), ("8", "North", "None"), ("9", "", "")]


@pytest.fixture
def homes(tmp_path):
    """Four homes, whose groups are in a side table or else at the ends of their rows."""

    def homes(side=None, name="side.csv", ends=(",",) * 4, **keys):
        rows = [
            f"{id},2024-01-01 0{hour}:00,1,{end}"
            for id, end in zip(IDS, ends, strict=True)
            for hour in (0, 1)
        ]
        (tmp_path / "homes.csv").write_text("\n".join(["id,time,kwh,area,tariff", *rows]))
        if side is not None:
            (tmp_path / name).write_text(side)
            keys["group_path"] = str(tmp_path / name)
        keys = {"unit": "id", "group": ["area", "tariff"], "public": True, **keys}
        keys["similar_ids"] = "different"
        path = str(tmp_path / "homes.csv")
        dataset = SeriesDataset(kind="series", path=path, time="time", values="kwh", **keys)
        table, quality = read_own_series(dataset)
        validate_series(table, dataset.format)
        return table, quality

    return homes


def groups(table):
    return table.select("unit", "group:area", "group:tariff").unique(maintain_order=True).rows()


@pytest.mark.parametrize(
    "side",
    [
        SIDE,
        "\ufeffHomes of 2024\n\n" + SIDE.replace(",", " ; ").replace("id ; area", "ID ; Area"),
        SIDE.replace("7,South,", "7,South,NA") + "8,north,\n8, North ,none\n7,?,\n",
        SIDE.replace("8,North", "8,north"),
    ],
)
def test_a_side_table_gives_each_unit_its_groups(homes, side):
    table, quality = homes(side)
    assert (groups(table), quality["unlisted_units"]) == (EXPECTED, 1)
    assert digest(table) == digest(homes(group=None)[0])


def test_a_side_table_may_be_json_or_list_nobody(homes):
    records = [dict(zip(("id", "area", "tariff"), row, strict=True)) for row in EXPECTED]
    assert groups(homes(json.dumps(records), "side.json")[0]) == EXPECTED
    table, quality = homes("id,area,tariff\n")
    assert (groups(table), quality["unlisted_units"]) == ([(id, "", "") for id in IDS], 4)


def test_columns_of_the_readings_give_the_same_groups(homes):
    table, quality = homes(ends=["North,flat", "South,NA", " north ,None", ","])
    assert (groups(table), quality["mixed_groups"]) == (EXPECTED, 0)


@pytest.mark.parametrize(
    ("side", "message"),
    [
        (SIDE + "007,South,flat\n", r"line 6, column 'area': .*side.csv, line 2 does"),
        (SIDE + ",South,flat\n", r"line 6, column 'id': the unit's id is empty"),
        (SIDE.replace("area", "arena"), r"no column 'area' \(`group`\). Did you mean 'arena'"),
    ],
)
def test_a_bad_side_table_is_refused_without_quoting_it(homes, tmp_path, side, message):
    with pytest.raises(InputError, match=message) as caught:
        homes(side)
    said = str(caught.value).replace(str(tmp_path), "")
    assert not any(cell in said for cell in ("007", "North", "South"))


@pytest.mark.parametrize("keys", [{"unit": None}, {"group": None}, {"group": ["area", "area"]}])
def test_a_side_table_needs_a_unit_and_distinct_groups(homes, keys):
    with pytest.raises(ValueError, match="`group`"):
        homes(SIDE, **keys)


def test_authors_take_their_groups_from_a_side_table(texts, tmp_path):
    (tmp_path / "side.csv").write_text(SIDE)
    (tmp_path / "open.csv").write_text("facts,note\nopen,words\n")
    keys = {"group_path": str(tmp_path / "side.csv"), "public_path": str(tmp_path / "open.csv")}
    keys["similar_ids"] = "different"
    notes = "id,facts,note\n" + "".join(f"{id},a,b\n" for id in IDS)
    table, quality = read_text(texts(notes, unit="id", group=["area", "tariff"], **keys))
    assert (groups(table)[:4], quality["unlisted_units"]) == (EXPECTED, 1)
    assert groups(table)[4][1:] == ("", "")


@pytest.mark.parametrize("has_groups", [True, False])
def test_the_london_recipe_lays_out_its_groups_or_says_that_it_has_none(tmp_path, has_groups):
    (tmp_path / "lcl_2013q1_day_rows.csv").write_text("readings")
    if has_groups:
        (tmp_path / "households.csv").write_text("LCLid,groups\nMAC1,Affluent\n")
    note = fetch("london", tmp_path / "data", tmp_path)
    assert ("only a header" in note) != has_groups
    assert len((tmp_path / "data/households.csv").read_text().splitlines()) == 1 + has_groups
