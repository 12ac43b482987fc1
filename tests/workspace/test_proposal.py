"""What `dplib init --data` proposes, asks and writes."""

import random
import zipfile
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
import yaml
from dvc.parsing.context import Context
from dvc.utils.serialize import load_yaml
from PIL import Image

from dplib.errors import InputError
from dplib.params.loading import load_params
from dplib.workspace.proposal import add_own_data, propose
from tests.support import stages
from tests.workspace.exports import ID, READING, bills, german, notes, readings, write

LONG = ["meter_id", "timestamp", "kwh"]
BILLS = ["customer", "age", "kwh", "tariff", "paid"]


@pytest.fixture
def init(tmp_path, monkeypatch):
    """Fill a folder, without git and DVC. It returns the data set, and keeps all that was said.

    These files have too few units for votes, so their facts are read exactly, as with --confirm.
    """

    def listening(*arguments):
        init.facts = (draft := propose(*arguments)).facts
        return draft

    monkeypatch.setattr("dplib.workspace.proposal.propose", listening)

    def init(path, ask=None, confirmed=True, **given):
        folder = init.folder = tmp_path / f"study-{len([*tmp_path.glob('study-*')])}"
        init.note = add_own_data(folder, path=str(path), given=given, ask=ask, confirmed=confirmed)
        init.text = (folder / "params.yaml").read_text()
        said = (init.note + init.text).replace(str(tmp_path), "")
        assert ID not in said
        assert READING not in said
        params = load_params(folder / "params.yaml")
        init.experiment = params.experiments["main"]
        [dataset] = params.datasets.values()
        return dataset

    return init


@pytest.fixture
def file(tmp_path):
    return tmp_path / "export.csv"


def test_readings_in_json_are_proposed_and_their_keys_are_listed_as_facts(init, tmp_path):
    path = tmp_path / "export.jsonl"
    pl.DataFrame(readings(), LONG, orient="row").write_ndjson(path)
    dataset = init(path)
    assert (dataset.kind, dataset.unit, dataset.values) == ("series", "meter_id", ("kwh",))
    assert "values" in init.facts


def test_readings_get_their_unit_rhythm_and_a_round_population(init, file):
    rows = [(*row, "Std") for row in readings(homes=23, step=30)]
    dataset = init(write(file, ["LCLid", "DateTime", "KWH/hh (per half hour) ", "stdorToU"], rows))
    assert (dataset.kind, dataset.unit, dataset.time) == ("series", "LCLid", "DateTime")
    assert (dataset.values, dataset.aggregate) == (("KWH/hh (per half hour)",), "sum")
    assert dataset.population == 20
    assert init.facts == ["frequency", "population", "windows"]
    assert (init.folder / dataset.path).read_bytes() == file.read_bytes()
    context, horizon, _ = init.experiment.windows.steps(dataset.frequency)
    assert context + horizon < 3 * 24
    assert init(file, confirmed=False, population=20, frequency="1h").unconfirmed == ("windows",)
    assert "not yet confirmed as public: windows" in " ".join(init.note.split())
    assert "repository as private as the data" in " ".join(init.note.split())


@pytest.mark.parametrize("seed", range(8))
def test_any_spelling_of_readings_gives_the_same_entry(file, seed):
    rng, rows = random.Random(seed), readings(days=4)
    separator, order = rng.choice(",;\t|"), rng.sample(range(3), 3)
    stamp = rng.choice(["%F %T", "%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p", "%FT%T+01:00"])
    mark = rng.choice(".,")
    cells = [(id, time.strftime(stamp), str(kwh).replace(".", mark)) for id, time, kwh in rows]
    if rng.random() < 0.5:
        rng.shuffle(cells)
    header = [rng.choice([str.upper, str.title])(LONG[at]) for at in order]
    above = rng.choice(["", "Export\n\n", f"Customer{separator}Acme{separator}Ltd\n"])
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
    write(file, header, [[row[at] for at in order] for row in cells], separator, above, encoding)
    draft = propose(str(file), {})
    found = [draft.get("unit"), draft.get("time"), *draft.get("values")]
    assert [name.lower() for name in found] == LONG
    figures = draft.trial()
    assert figures["total"] == pytest.approx(sum(kwh for *_, kwh in rows))
    assert (figures["units"], figures["rows"]) == (12, len(rows))


def test_a_windows_export_with_a_date_and_a_clock(init, file):
    dataset = init(german(file, ["Zähler", "Datum", "Uhrzeit", "Verbrauch"], readings()))
    assert (dataset.unit, dataset.time) == ("Zähler", ("Datum", "Uhrzeit"))
    assert dataset.encoding == "cp1252"
    assert "encoding" in init.facts
    assert "not UTF-8" in init.note


def test_a_workbook_is_read_past_its_cover_sheet(init, tmp_path):
    from xlsxwriter import Workbook

    with Workbook(tmp_path / "export.xlsx") as book:
        book.add_worksheet("About").write_column(0, 0, ["Readings", "of March"])
        pl.DataFrame(readings(), LONG, orient="row").write_excel(book, "Data")
    assert init(tmp_path / "export.xlsx").unit == "meter_id"


def test_a_column_for_each_meter_is_never_listed(init, file):
    table = pl.DataFrame(readings(days=10), LONG, orient="row").pivot("meter_id", index="timestamp")
    table.with_columns(Total=pl.sum_horizontal(pl.exclude("timestamp"))).write_csv(file)
    dataset = init(file)
    assert (dataset.layout, dataset.other_columns) == ("column-per-unit", ("Total",))
    table[:, :4].write_csv(file)  # three could be the channels of one meter
    with pytest.raises(InputError, match="--set layout=column-per-unit") as error:
        init(file)
    assert ID not in str(error.value)
    write(file, ["time", "Ann", "Bob", "Cy"], table[:, :4].rows())
    with pytest.raises(InputError, match="--set layout=column-per-unit"):
        init(file)
    assert "values" in propose(str(file), {"layout": "rows"}).facts
    assert init(write(file, ["time", *range(1, 25)], [r + r[1:] for r in table.rows()])).layout


def test_sums_beside_the_meters_are_left_out_or_warned_of(init, file):
    rows = pl.DataFrame(readings(), LONG, orient="row").pivot("meter_id", index="timestamp").rows()
    names = ["time", *(f"M{n}" for n in range(8)), "TotalFeeder1", "Avg", "Gesamtverbrauch", "Rest"]
    assert init(write(file, names, rows)).other_columns == tuple(names[9:12])
    assert "named unlike the rest" in " ".join(init.note.split())
    assert "than meters: 3 of the columns" in " ".join(init.note.split())
    dataset = init(write(file, [*names[:-3], "outdoortemp", "Power Station", "M9"], rows))
    assert (dataset.other_columns, dataset.aggregate) == (("TotalFeeder1",), "sum")
    assert dataset.covariates == ("outdoortemp",)


@pytest.mark.parametrize(("name", "first"), [("Okafor", 12_000_001), ("House", 0.25)])
def test_a_meter_that_could_be_a_column_of_ids_is_a_question_that_lists_none(file, name, first):
    times = [time for _, time, _ in readings(homes=1)]
    rows = [[time, *[first + 2 * n] * 9] for n, time in enumerate(times)]
    write(file, ["timestamp", *(f"MAC00{n}" for n in range(8)), name], rows)
    with pytest.raises(InputError, match="layout=column-per-unit") as error:
        propose(str(file), {})
    assert "MAC" not in str(error.value)


@pytest.mark.parametrize("id", ["Ann Lee{}", "ann{}@example.org", "K10{}"])
def test_a_first_record_is_doubted_by_the_form_of_its_id(file, id):
    rows = [(id.format(n % 40 + 1), 20 + n % 50, ["flu", "cold"][n % 2]) for n in range(120)]
    write(file, None, [(id.format(0), "unknown", "question"), *rows])
    with pytest.raises(InputError, match="first_row=record") as error:
        propose(str(file), {})
    assert id.format(0) not in str(error.value)


def test_a_bad_cell_under_a_meter_is_pointed_at_by_its_line(file):
    rows = [[time, *[kwh] * 6] for _, time, kwh in readings(homes=1)]
    rows[5][1] = "1.2.3"
    with pytest.raises(InputError, match="line 7, column 2 ") as error:
        propose(str(write(file, ["time", *(f"MAC{n}" for n in range(6))], rows)), {})
    assert "MAC" not in str(error.value)


@pytest.mark.parametrize(("name", "first"), [("contract", 1200000000011), ("k1", 1)])
def test_numbered_channels_beside_numeric_ids_are_no_meters(file, name, first):
    rows = [(first + int(id), time, *[kwh] * 6) for id, time, kwh in readings(homes=4)]
    write(file, [name, "timestamp", *(f"ch{n}" for n in range(6))], rows)
    with pytest.raises(InputError, match=rf"--unit {name}\s+--unit none"):
        propose(str(file), {})
    with pytest.raises(InputError, match="Remove `layout`, and name the column"):
        propose(str(file), {"layout": "column-per-unit"})


def test_quarter_hours_beside_a_date_are_a_day(file):
    rows = [(1200000000011 + n, f"2024-03-1{d}", *[0.25] * 96) for n in range(12) for d in range(3)]
    write(file, ["contract", "date", *(f"Q{n}" for n in range(1, 97))], rows)
    figures = propose(str(file), {"unit": "contract"}).trial()
    assert (figures["units"], figures["total"]) == (12, 12 * 3 * 24)


@pytest.mark.parametrize("label", ["high", "rare"])
def test_a_short_first_text_is_not_taken_for_a_name(init, file, label):
    write(file, None, [("kmiller", "Miller HIV positive", label), *notes()])
    with pytest.raises(InputError, match=r"first_row=names\s+--set first_row=record") as error:
        init(file)
    dataset = init(file, first_row="record", unit="column_1")
    assert (dataset.input, dataset.label) == (("column_2",), "column_3")
    assert "miller" not in (str(error.value) + init.text + init.note).lower()


def test_a_column_named_as_one_of_its_values_is_a_question(init, file):
    write(file, ["author", "note", "high"], notes())
    assert init(file, ask=lambda _, choices: choices[0]).label == "high"
    with pytest.raises(InputError, match="first_row=names"):
        init(file)


def test_ids_under_a_repeated_name_or_none_or_with_a_fraction_are_never_passed_over(init, file):
    with pytest.raises(InputError, match="column 6: has the name of column 1"):
        init(write(file, [*BILLS, "Customer"], [(*row, row[0]) for row in bills()]))
    with pytest.raises(InputError, match="column 1: seems to hold ids"):
        init(write(file, ["", *BILLS[1:]], bills()))
    for odd in (1, 240):
        rows = [(f"{int(id)}.1" if n < odd else int(id), *r) for n, (id, *r) in enumerate(bills())]
        with pytest.raises(InputError, match=r"--unit patient_id\s+--unit none"):
            init(write(file, ["patient_id", *BILLS[1:]], rows))
        assert [*init(file, unit="none").numbers] == ["age", "kwh"]


def test_a_number_that_parts_the_series_is_a_question(init, file):
    write(file, ["punkt", "zeit", "wert"], [(int(id), *rest) for id, *rest in readings()])
    with pytest.raises(InputError, match=r"--unit punkt\s+--unit none"):
        init(file)


def test_the_customers_details_above_the_header_are_not_taken_for_it(init, file):
    rows, above = [row[1:] for row in readings(1, 15)], "Name,Smith\nAccount,12345\n"
    assert init(write(file, ["Time", "kWh"], rows, above=above)).values == ("kWh",)


def test_visits_with_dates_are_a_table(init, file):
    rng = random.Random(0)
    rows = [(f"2024-01-{rng.randint(1, 30):02}", *row) for row in bills()]
    assert init(write(file, ["billed", *BILLS], rows)).kind == "table"


def test_a_day_in_each_row(init, file):
    days = {}
    for id, time, kwh in readings():
        days.setdefault((id, time.date()), []).append(kwh)
    header = ["household", "day", *(f"{hour:02}:00" for hour in range(24))]
    dataset = init(write(file, header, [(*key, *day) for key, day in days.items()]))
    assert (dataset.kind, dataset.unit, dataset.time) == ("series", "household", "day")


def test_registers_exports_levels_and_daily_readings(init, file):
    rows = readings()
    rising = [(id, time, 1000 + row / 4) for row, (id, time, _) in enumerate(rows)]
    assert init(write(file, LONG, rising)).cumulative
    assert "cumulative" in init.facts
    solar = [(id, time, -kwh if time.hour == 12 else kwh) for id, time, kwh in rows]
    dataset = init(write(file, LONG, solar))
    assert (dataset.negative, dataset.cumulative) == ("keep", False)
    assert "negative" in init.facts
    daily = [(id, time.date(), kw) for id, time, kw in readings(days=40, step=1440)]
    dataset = init(write(file, ["site", "date", "power_kw"], daily))
    assert (dataset.frequency, dataset.aggregate) == (timedelta(days=1), "mean")


def test_a_single_series_is_cut_at_a_date_to_confirm_and_warned_of(init, file):
    dataset = init(write(file, LONG, readings(homes=1, days=20)), confirmed=False)
    assert (dataset.unit, f"{dataset.split.train_end:%F}") == (None, "2024-03-26")
    assert (f"{dataset.split.train_start:%F}", dataset.span_hours) == ("2024-03-11", 24)
    assert (dataset.population, dataset.interval) == (None, timedelta(hours=1))
    assert {"split", "interval"} <= {*dataset.unconfirmed}
    rows = [row[1:] for row in readings(homes=1, days=20)]
    assert "values" in propose(str(write(file, ["time", "MAC003718"], rows)), {}).facts
    assert "nobody to hide among" in init.note


def test_a_single_series_keeps_the_period_and_the_span_that_are_given(init, file):
    write(file, LONG[1:], [row[1:] for row in readings(homes=1, days=20, step=30)])
    period = {"train_start": "2024-03-01", "train_end": "2024-03-25"}
    dataset = init(file, confirmed=False, span="2d", split=period)
    assert (dataset.span_hours, dataset.split.train_start.day) == (48, 1)
    assert (dataset.interval, "split" in dataset.unconfirmed) == (timedelta(minutes=30), False)
    dataset = init(file, confirmed=False, split={"train_end": "2024-03-25"})
    assert (dataset.split.train_end.day, "split" in dataset.unconfirmed) == (25, True)


def test_an_ambiguous_date_is_asked_about_or_stops_with_its_flag(init, file):
    rows = [(id, f"{time.day - 10:02}/04/2024 {time:%H:%M}", kwh) for id, time, kwh in readings()]
    with pytest.raises(InputError, match=r"--set date_order=day-first\s+--set date_order=month"):
        init(write(file, LONG, rows))
    answers = iter(["day-first", "yes"])
    dataset = init(file, ask=lambda *_: next(answers), confirmed=False)
    assert (dataset.date_order, dataset.unconfirmed) == ("day-first", ())


def test_a_table_gets_round_ranges_and_no_rare_category(init, file):
    rows = [(*row[:3], "royal", row[4]) if row[0] == ID else row for row in bills()]
    rows[5] = (rows[5][0], 117, *rows[5][2:])
    dataset = init(write(file, BILLS, rows))
    assert (dataset.unit, dataset.label, dataset.classes) == ("customer", "paid", ("no", "yes"))
    assert dataset.numbers == {"age": (20, 90), "kwh": (0, 9000)}  # less ten units at each end
    assert dataset.categories == {"tariff": ("flat", "timed")}
    assert {*init.facts} == {"classes", "numbers", "categories", "population"}
    init(file, population=150, classes=["yes", "no"])
    assert init.facts == ["numbers", "categories"]


@pytest.mark.parametrize("spelt", ["{}", "K-{}", "u{}@example.org", "4{}7"])
def test_a_column_that_looks_like_ids_is_never_passed_over(init, file, spelt):
    write(file, ["wer", *BILLS[1:]], [(spelt.format(id), *rest) for id, *rest in bills()])
    with pytest.raises(InputError, match=r"--unit wer\s+--unit none") as error:
        init(file)
    assert ID not in str(error.value)
    assert init(file, unit="WER").unit == "wer"
    dataset = init(file, unit="none")
    assert (dataset.unit, [*dataset.numbers]) == (None, ["age", "kwh"])
    assert "guarantee is for one record" in init.note


def test_the_column_of_people_wins_over_other_ids_and_two_of_them_are_a_question(init, file):
    rows = [(number, *row) for number, row in enumerate(bills())]
    assert init(write(file, ["bill_id", *BILLS], rows)).unit == "customer"
    with pytest.raises(InputError, match=r"--unit meterNo\s+--unit customer"):
        init(write(file, ["meterNo", *BILLS], rows))


@pytest.mark.parametrize("header", [BILLS, None])
def test_a_record_is_never_taken_for_the_header(init, file, header):
    rows = bills()
    rows[0] = (ID, "?", *rows[0][2:])
    unit = "customer" if header else "column_1"
    assert init(write(file, header, rows), unit=unit).label == ("paid" if header else "column_5")
    rows[0] = (ID, "forty", *rows[0][2:])
    with pytest.raises(InputError, match="is not a number") as error:
        init(write(file, header, rows), unit=unit)
    assert "forty" not in str(error.value)


def test_awkward_names_and_labels_reach_dplib_dvc_and_older_yaml_unchanged(init, file):
    names = ["customer id", "no", "1", 'it\'s "on": #${x}', "on"]
    spelt = {"flat": "true", "timed": "007 \\ \u2028 é", "yes": "1e3", "no": "2024-01-01"}
    rows = [(*row[:3], spelt[row[3]], spelt[row[4]]) for row in bills()]
    dataset = init(write(file, names, rows))
    assert (dataset.label, dataset.classes) == ("on", ("1e3", "2024-01-01"))
    assert [*dataset.numbers] == ["1", "no"]
    assert dataset.categories == {names[3]: (spelt["timed"], "true")}
    assert Context(load_yaml(init.folder / "params.yaml")).value == yaml.safe_load(init.text)


def test_texts_are_classified_or_written(init, file, tmp_path):
    dataset = init(write(file, ["author", "note", "urgency"], notes()))
    assert (dataset.unit, dataset.input, dataset.label) == ("author", ("note",), "urgency")
    assert init.experiment.workload == "classification"
    pairs = [(id, note, note.upper() if id != ID else "") for id, note, _ in notes()]
    table = pl.DataFrame(pairs, ["user", "letter", "summary"], orient="row")
    table.write_ndjson(tmp_path / "export.jsonl")
    dataset = init(tmp_path / "export.jsonl")
    assert (dataset.input, dataset.target, dataset.empty) == (("letter",), "summary", "skip")
    assert "empty" in init.facts
    with pytest.raises(InputError, match=r"--target before\s+--target after"):
        init(write(file, ["user", "before", "after"], pairs))


def test_images_in_a_folder_an_archive_or_with_a_table(init, tmp_path):
    rng, folder, listed = np.random.default_rng(0), tmp_path / "scans", []
    with zipfile.ZipFile(tmp_path / "scans.zip", "w") as archive:
        for number in range(24):
            name = f"{['ill', 'well'][number % 2]}/{number}.png"
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(0, 255, (6, 8, 3), np.uint8)).save(folder / name)
            archive.write(folder / name, name)
            listed.append((name, "ab"[number % 2], f"{77 + number // 2:04}"))
    for path in (folder, tmp_path / "scans.zip"):
        dataset = init(path)
        assert (dataset.shape, dataset.classes, dataset.unit) == ((6, 8, 3), ("ill", "well"), None)
        assert "guarantee is for one image" in init.note
        assert "shape" in init.facts
    write(folder / "scans.csv", ["file", "label", "patient"], listed)
    dataset = init(folder)
    assert (dataset.unit, dataset.classes, dataset.population) == ("patient", ("a", "b"), 10)
    assert (init.folder / dataset.labels).is_file()


def test_a_stop_leaves_no_workspace(dplib, file, tmp_path):
    write(file, ["wer", *BILLS[1:]], bills())
    for options, message in [
        ([], "--unit wer"),
        (["--unit", "who"], "no such column"),
        (["--unit", "wer", "--set", "lable=paid"], "did you mean 'label'"),
        (["--set", "kind"], "a key and a value"),
        (["--recipe", "ett"], "not both"),
    ]:
        assert message in dplib("init", tmp_path / "study", "--data", file, *options, fails=True)
    assert [*tmp_path.iterdir()] == [file]


def test_a_paid_proposal_learns_and_is_released_as_it_is(init, file, dplib):
    init(write(file, BILLS, bills(2400)), confirmed=False)
    folder, params = init.folder, yaml.safe_load(init.text)
    (folder / "data.dvc").write_text("outs:\n- {path: data, md5: abc.dir}\n")
    stages.run(stages.prepare(folder, params), "train", "evaluate", "release")
    assert stages.read(folder, "out/evaluate/main/metrics.json")["accuracy"] > 0.85
    assert "Warning" not in dplib("verify", folder / "release/main")
    dplib("predict", folder / "release/main", file, "-o", folder / "labels.csv")
    written = pl.read_csv(folder / "labels.csv", infer_schema=False)
    assert written["unit"].to_list() == [row[0] for row in bills(2400)]


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("london_smart_meters/lcl_2013_10homes_long.csv.xz", {"unit": "LCLid", "time": "tstp"}),
        ("uci_household_power/household_power_consumption_head.txt.gz", {"aggregate": "mean"}),
        ("mnli/mismatched_sample_tokenized.tsv.xz", {"label": "column_1", "population": 1000}),
        ("samsum/val.json.xz", {"input": ["dialogue"], "target": "summary"}),
        ("mnist/t10k-images-idx3-ubyte.gz", {"shape": [28, 28], "population": 10_000}),
    ],
)
def test_real_files_need_no_flag(real_data, name, keys):
    draft = propose(str(real_data / name), {})
    assert {key: draft.get(key) for key in keys} == keys
