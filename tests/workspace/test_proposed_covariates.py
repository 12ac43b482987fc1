"""`dplib init` finds the temperature and the holidays, and never proposes to forecast them."""

from datetime import datetime, timedelta

import pytest

from dplib.errors import InputError
from dplib.params.loading import load_params
from dplib.workspace.proposal import add_own_data, propose
from tests.workspace.exports import write

TIMES = [datetime(2024, 1, 1) + timedelta(hours=hour) for hour in range(72)]
CELLS = {"holiday": lambda n: "yes" if n < 24 else "no", "holiday_name": lambda n: "New Year"}


def export(path, *names, units=3):
    cells = [CELLS.get(name, lambda n: f"{n * 7 % 11}.5") for name in names]
    rows = (
        [f"home-{unit}", str(time), *(cell(n) for cell in cells)]
        for unit in range(units)
        for n, time in enumerate(TIMES)
    )
    return str(write(path, ["meter_id", "time", *names], [*rows]))


@pytest.mark.parametrize(
    ("names", "given", "expected"),
    [
        (
            ["load", "apparentTemperature", "temp_c", "holiday"],
            {},
            [["load"], ["temp_c", "holiday"]],
        ),
        (["kwh", "indoor_temp"], {}, [["kwh"], None]),
        (["temperature"], {}, [["temperature"], None]),
        (["load", "temperature"], {"covariates": "none"}, [["load"], "none"]),
        (["load", "wind"], {"covariates": "wind"}, [["load"], ["wind"]]),
    ],
)
def test_columns_are_told_apart_by_their_names(tmp_path, names, given, expected):
    draft = propose(export(tmp_path / "a.csv", *names), given | {"split": {"seed": 1}})
    assert [draft.get("values"), draft.get("covariates")] == expected
    assert "covariates" not in draft.facts


def test_a_choice_that_cells_decided_has_to_be_confirmed(tmp_path):
    draft = propose(export(tmp_path / "a.csv", "kwh", "holiday_name"), {"split": {"seed": 1}})
    assert (draft.get("covariates"), "covariates" in draft.facts) == ([], True)


@pytest.mark.parametrize(
    ("name", "is_shared"),
    [
        ("Outdoor temperature (°C)", True),
        ("Temp", True),
        ("is_bank_holiday", True),
        ("Temp Office", False),
        ("smith_temp", False),
        ("Holiday Inn", False),
        ("Feiertage", True),
        ("Ferienhaus", False),
        ("holidayhome", False),
        ("Temp School", False),
    ],
)
def test_a_meter_that_is_named_like_a_covariate_reaches_no_other_unit(tmp_path, name, is_shared):
    header = ["time", *(f"meter_{unit}" for unit in range(8)), name]
    rows = [[str(time), *[f"{n * 7 % 11}.5"] * 8, str(n % 2)] for n, time in enumerate(TIMES)]
    draft = propose(str(write(tmp_path / "a.csv", header, rows)), {"split": {"seed": 1}})
    assert draft.get("covariates") == ([name] if is_shared else None)


def test_values_of_both_kinds_are_each_aggregated_in_their_own_way(tmp_path):
    given = {"values": ["kwh", "temperature"], "split": {"seed": 1}}
    draft = propose(export(tmp_path / "a.csv", "kwh", "temperature"), given)
    assert (draft.settings().aggregates, draft.get("covariates")) == (("sum", "mean"), None)


def test_side_files_are_copied_and_their_columns_are_found(tmp_path):
    rows = [["rain", "0.9", str(time), "3.5", "2.5"] for time in TIMES]
    weather = write(tmp_path / "w.csv", ["type", "humidity", "at", "dewPoint", "temperature"], rows)
    (days := tmp_path / "days.txt").write_text("2024-01-01\n2024-12-25\n")
    keys = {"path": export(tmp_path / "a.csv", "kwh", "temp"), "ask": None, "confirmed": True}
    given = {"covariates": [{"path": str(weather)}, {"path": str(days)}], "split": {"seed": 1}}
    add_own_data(folder := tmp_path / "study", given=given, **keys)

    [dataset] = load_params(folder / "params.yaml").datasets.values()
    assert dataset.covariate_names == ("temperature", "holiday")
    copies = [(folder / path).read_bytes() for path in dataset.side_paths if path[:5] == "data/"]
    assert copies == [weather.read_bytes(), days.read_bytes()]
    write(weather, ["type", "humidity", "at", "dewPoint", "wind"], rows)
    with pytest.raises(InputError, match=r"Name those to read \(humidity, dewPoint, wind\)"):
        add_own_data(folder, given=given, **keys)
