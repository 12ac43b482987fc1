"""Which column `dplib init` takes for the unit, the label and the inputs, as exports have them."""

import json
import random

import numpy as np
import pytest
import yaml

from dplib.data.text.reader import read_inputs
from dplib.errors import InputError
from dplib.workspace.proposal import add_own_data, propose
from tests.support.readers import splits_of
from tests.workspace.exports import readings, write

BANDS = [f"[{age}-{age + 10})" for age in range(0, 100, 10)]


@pytest.fixture
def table(tmp_path):
    """Write a file from a function for each column, which gets a generator and the row's number."""

    def table(columns, rows=300):
        rng = random.Random(0)
        cells = [[cell(rng, n) for cell in columns.values()] for n in range(rows)]
        return str(write(tmp_path / "export.csv", [*columns], cells))

    return table


def one_of(*values):
    return lambda rng, _: rng.choice(values)


def between(low, high):
    return lambda rng, _: rng.randint(low, high)


def asked(path, **given):
    """The choices of the first question, or None if there is none."""
    try:
        propose(path, given)
    except InputError as error:
        return [line.split(maxsplit=1)[1].strip("'") for line in str(error).splitlines()[2:]]
    return None


def inputs(draft):
    return {*(draft.get("numbers") or ())}, {*(draft.get("categories") or ())}


PATIENTS = random.Random(1).sample(range(10**5, 10**8), 100)
STAY = {
    "age": one_of(*BANDS),
    "admission_type_id": between(1, 4),
    "days": between(1, 14),
    "label": one_of("NO", "<30"),
}
VISITS = {"encounter_id": lambda _, n: 50_000 + 37 * n}


def test_the_patient_is_protected_and_neither_id_is_an_input(table):
    draft = propose(table(VISITS | {"patient_nbr": lambda _, n: PATIENTS[n % 100]} | STAY), {})
    assert (draft.get("unit"), draft.trial()["units"]) == ("patient_nbr", 100)
    assert inputs(draft) == ({"days"}, {"age", "admission_type_id"})


@pytest.mark.parametrize(
    "columns",
    [
        {"potilas": one_of(*PATIENTS)},
        {"potilas": lambda _, n: 1 + n // 4},
        {"potilas": between(1, 150)},
        {
            "potilas": lambda _, n: 1 + n * 7 % 60,
            "sukupuoli": lambda _, n: "MN"[n * 7 % 60 % 3 > 0],
        },
        {"potilas": lambda _, n: f"T{n // 15:02}"},
        {"potilas": lambda _, n: f"{PATIENTS[n % 100]:x}"},
        {"potilas": lambda _, n: f"{n % 100 // 9:03}-{PATIENTS[n % 100] % 9999}"},
        {"potilas": lambda _, n: f"{'ABCDEFGH'[n % 8]}ino {'KLMNOPR'[n % 7]}anen"},
    ],
)
def test_recurring_ids_under_any_name_are_never_passed_over_for_the_visit(table, columns):
    path = table(VISITS | columns | STAY)
    assert asked(path) == ["encounter_id", "potilas", "none"]
    with pytest.raises(InputError, match="Each 'encounter_id' belongs to one 'potilas'"):
        propose(path, {})
    assert "potilas" not in set.union(*inputs(propose(path, {"unit": "encounter_id"})))


def test_the_owner_of_several_scans_is_found_in_their_table_of_labels(table, tmp_path):
    np.savez(tmp_path / "x.npz", images=np.zeros((120, 2, 2), np.uint8))
    columns = {"file": lambda _, n: f"x.npz/{n}", "label": one_of("a", "b")}
    labels = table(columns | VISITS | {"potilas": lambda _, n: n // 3}, rows=120)
    assert asked(str(tmp_path / "x.npz"), labels=labels) == ["encounter_id", "potilas", "none"]


def test_times_costs_constants_bands_codes_and_amounts_are_not_offered(table):
    columns = {
        "alku": lambda rng, _: f"{rng.randint(0, 23)}:{rng.randint(10, 59)}",
        "hinta": lambda rng, _: f"${rng.randint(10, 999)}.00",
        "sairaala": one_of("H0042"),
        "ika": one_of(*(f"{age} to {age + 4}" for age in range(10, 90, 5))),
        "kuukausi": lambda _, n: f"{2018 + n // 60}-{n // 5 % 12 + 1:02}",
        "purpose": one_of(*(f"A4{n}" for n in range(11))),
        "summa": lambda rng, _: int(rng.lognormvariate(8, 1)),
        "alter": lambda _, n: 20 + n * 7 % 60,
        "ryhma": lambda _, n: (20 + n * 7 % 60) // 20,
    }
    draft = propose(table(columns | STAY), {})
    assert (draft.get("unit"), draft.trial()["units"]) == (None, 300)
    assert {"purpose", "admission_type_id"} <= inputs(draft)[1]


def test_a_doctor_is_named_beside_the_patient_but_a_site_does_not_stand_for_its_people(table):
    people = {"wer": lambda _, n: f"K-{1000 + n % 100}"}
    doctors = {"patient_id": people["wer"], "doctor_id": between(100, 140)}
    draft = propose(table(doctors | STAY), {})
    assert (draft.get("unit"), inputs(draft)[0]) == ("patient_id", {"days"})
    assert "those of 'doctor_id'" in draft.warnings[0]
    assert asked(table({"site_id": between(1, 5)} | people | STAY)) == ["site_id", "wer", "none"]


def test_the_customer_of_several_meters_is_found_beyond_the_first_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("dplib.data.proposal.preview.ROWS", 72)
    header = ["meter_id", "timestamp", "kwh", "jakso", "yksikko", "asiakas"]
    rows = [(*row, "ab"[int(row[0]) % 2], "kWh", f"A-{int(row[0]) // 2}") for row in readings()]
    assert asked(str(write(tmp_path / "a.csv", header, rows))) == ["meter_id", "asiakas", "none"]
    path = write(tmp_path / "b.csv", header[:-1], [row[:-1] for row in rows])
    assert propose(str(path), {}).get("unit") == "meter_id"


def test_readings_offer_no_constant_clock_or_cost_but_the_names_of_a_few_homes(tmp_path):
    header = ["koti", "timestamp", "kwh", "loppu", "hinta", "mittayksikko", "laatu"]
    rows = [
        ("XYZ"[int(id) % 3], time, kwh, f"{time:%H}:59", f"€{kwh:.2f}", "kWh", "ab"[time.hour > 5])
        for id, time, kwh in readings(homes=3)
    ]
    assert asked(str(write(tmp_path / "a.csv", header, rows))) == ["koti", "none"]


@pytest.mark.parametrize("name", ["diag_1", "koodi"])
def test_codes_that_are_mostly_digits_are_categories(table, name):
    codes = {name: lambda rng, n: "V57" if n % 25 == 24 else rng.choice([410, 428, 250.01])}
    draft = propose(table({"patient_id": lambda _, n: f"P{n:04}"} | codes | STAY), {})
    assert draft.get("categories")[name] == ["250.01", "410", "428", "V57"]


def paid(path, tmp_path, **given):
    add_own_data(tmp_path / "study", path=str(path), given=given, ask=None, confirmed=False)
    return yaml.safe_load((tmp_path / "study/params.yaml").read_text())["datasets"]["records"]


def test_the_votes_find_lists_of_codes_and_no_range_of_ids(table, tmp_path):
    columns = {
        "patient": lambda _, n: f"P{n // 2}",
        "kaynti": lambda _, n: 50_000 + 37 * n,
        "doctor_id": lambda rng, n: rng.choice([1, 2, 1000 + n, 9000 + n]),
        "clinic_id": between(1, 3),
    }
    found = paid(table(columns | STAY, rows=6000), tmp_path)
    assert ([*found["numbers"]], "unconfirmed" in found) == (["days"], False)
    assert [*found["categories"]] == ["clinic_id", "age", "admission_type_id"]


def test_a_short_list_that_the_vote_misses_is_used_and_waits_to_be_confirmed(table, tmp_path):
    codes = [f"A{40 + n}" for n in range(25)]
    columns = {"days": between(8, 15), "purpose": lambda _, n: codes[n % 25]}
    found = paid(table(columns | {"label": one_of("a", "b")}, rows=500), tmp_path)
    assert (found["categories"], found["unconfirmed"]) == ({"purpose": codes}, ["categories"])


@pytest.mark.parametrize(
    ("names", "label"),
    [
        (["diagnosis", "died", "days"], None),
        (["diagnosis", "kuollut", "days"], None),
        (["days", "kuollut", "ward"], None),
        (["days", "diagnosis", "sex"], None),
        (["ward", "days", "kuollut"], "kuollut"),
        (["diagnosis", "days"], "diagnosis"),
    ],
)
def test_the_label_is_asked_for_unless_it_is_plain(table, names, label):
    cells = {"diagnosis": one_of(*"abc"), "ward": one_of(*"xyz"), "sex": one_of(*"MF")}
    cells["days"] = between(1, 60)
    path = table({name: cells.get(name, between(0, 1)) for name in names})
    assert asked(path) == (None if label else names)
    assert not label or propose(path, {}).get("label") == label


def test_an_instruction_keeps_its_input_where_most_records_have_none(tmp_path):
    records = [
        {"instruction": f"Why did my pump use {n} units?", "output": f"It ran for {n} hours then."}
        | [{"input": f"Tariff {n}"}, {"input": ""}, {"remark": f"seen on day {n}"}][n % 3]
        for n in range(60)
    ]
    (path := tmp_path / "export.jsonl").write_text("\n".join(map(json.dumps, records)))
    draft = propose(str(path), {})
    assert (draft.get("input"), draft.get("target")) == (["instruction", "input"], "output")
    assert draft.warnings[-1].endswith("add them to `input`: 'remark'")
    dataset = draft.settings()
    assert sum(map(len, splits_of(dataset).values())) == 60
    assert read_inputs(path, dataset.format)["input_1"].to_list()[:3] == ["Tariff 0", "", ""]
    assert "partial_inputs" not in draft.settings(partial_inputs=False).format.model_dump()

    path.write_text(json.dumps({"instruction": "", "input": "", "output": "Nothing was asked."}))
    with pytest.raises(InputError, match="the input is empty"):
        splits_of(dataset)


def test_the_diabetes_archive_needs_only_its_label(real_data, dplib, tmp_path):
    archive = real_data / "diabetes_130/dataset_diabetes.zip"
    dplib("init", "study", "--data", archive, "--label", "readmitted", cwd=tmp_path)
    said = dplib("inspect", "records", "--json", cwd=tmp_path / "study")
    figures, _ = json.JSONDecoder().raw_decode(said)  # a note on the code book follows
    assert (figures["units"], figures["rows"]) == (71_518, 101_766)
    found = yaml.safe_load((tmp_path / "study/params.yaml").read_text())["datasets"]["records"]
    assert (found["unit"], "unconfirmed" in found) == ("patient_nbr", False)
    assert {"admission_type_id", "discharge_disposition_id", "diag_1"} <= {*found["categories"]}
    assert not {"encounter_id", "patient_nbr"} & {*found["numbers"], *found["categories"]}
