"""The guarantee from the raw file on: `dplib init`, then the real stages."""

import json
import math
import random
from contextlib import chdir
from datetime import datetime, timedelta
from itertools import count

import numpy as np
import pytest
import yaml
from PIL import Image

from dplib.data.proposal.preview import Column
from dplib.errors import InputError
from dplib.privacy import votes
from dplib.privacy.mechanism import GaussianSum
from dplib.privacy.stream import SecretStream
from dplib.release.folder import verify
from dplib.workspace.ledgers import named_ledger
from dplib.workspace.proposal import add_own_data
from tests.pipeline.test_guarantee import flat, record
from tests.support import stages
from tests.workspace.exports import bills, german, notes, readings, write

BILLS = ["customer", "age", "kwh", "tariff", "paid"]
RARE = ("huntington", "royal", "9000000")
QUICK = {"training": {"steps": 3, "batch_size": 10_000, "clip_norm": 0.5}}
TINY_TEXT = {"pretrained": "none", "fresh": {"width": 8, "depth": 1}, "max_input_tokens": 8}
TINY_SERIES = {"model": {"width": 4, "depth": 1, "heads": 1}, "pretraining": "none"}


def table(folder, extreme):
    own = [("9999", 117 + n, 9_000_000, "royal", "huntington") for n in range(2000 * extreme)]
    return write(folder / "export.csv", BILLS, [*own, *bills(1600)])


def texts(folder, extreme):
    own = [("9999", f"a royal note of some length, number {n}", "huntington") for n in range(400)]
    return write(folder / "export.csv", ["author", "note", "label"], own * extreme + notes(600))


def series(folder, extreme):
    """The extreme unit comes first, has a register that is read every five minutes, and exports."""
    times = (datetime(2020, 1, 1) + timedelta(minutes=5 * n) for n in range(21_000 * extreme))
    own = [("9999", time, 9_000_000 * (n - 9000)) for n, time in enumerate(times)]
    return write(folder / "export.csv", ["meter_id", "timestamp", "kwh"], own + readings(140, 3))


def images(folder, extreme):
    """The extreme unit's pictures come first, and are the only ones in colour."""
    draw, listed = np.random.default_rng(0), []
    (folder / "scans").mkdir(parents=True)
    for number in range(300 + 60 * extreme):
        is_own, name = number >= 300, f"{999 - number}.png"
        pixels = draw.integers(0, 255, (4, 4, 3) if is_own else (4, 4), np.uint8)
        Image.fromarray(pixels).save(folder / "scans" / name)
        listed.append(
            (name, *(("huntington", "P9999") if is_own else ("ab"[number % 2], f"P{number}")))
        )
    write(folder / "scans/scans.csv", ["file", "label", "patient"], listed)
    return folder / "scans"


KINDS = {
    "table": (table, QUICK),
    "text": (texts, QUICK | {"model": TINY_TEXT}),
    "series": (series, QUICK | TINY_SERIES),
    "images": (images, QUICK | {"model": {"width": 2}}),
}


def init(folder, file, experiment=(), confirmed=False, **given):
    """A workspace that is prepared up to training. Gives its params."""
    add_own_data(folder, path=str(file), given=given, ask=None, confirmed=confirmed)
    params = yaml.safe_load((folder / "params.yaml").read_text())
    params["experiments"]["main"] |= dict(experiment)
    (folder / "data.dvc").write_text("outs:\n- {path: data, md5: abc.dir}\n")
    stages.prepare(folder, params)
    return params


def dataset(params):
    [only] = params["datasets"].values()
    return only


def charges(folder):
    with chdir(folder):
        return named_ledger().charges()


def listening(patch, tape, frozen=None):
    """Note each sum that `init` noises, and give the noised ones of `frozen`, if there is one."""
    privatize, histograms = GaussianSum.privatize, votes.Histograms.count
    noisy_count = votes.noisy_count

    def count_units(units, entry):
        tape.append((units, frozen[len(tape)][1] if frozen else noisy_count(units, entry), 1))
        return tape[-1][1]

    def count_votes(counter, ballots, listed=()):
        def listen(noise, exact, stream):
            labels = {q: sorted({*listed, *filter(None, ballots[q])}) for q in ballots}
            named = {
                (q, a): n for q in exact for a, n in zip(labels[q], exact[q].tolist(), strict=True)
            }
            assert noise.noise_std == pytest.approx(counter.entry.noise_multiplier * noise.bound)
            noised = privatize(noise, exact, stream)
            output = {
                (q, a): n for q in exact for a, n in zip(labels[q], noised[q].tolist(), strict=True)
            }
            output |= frozen[len(tape)][1] if frozen else {}  # an answer of its own keeps its noise
            tape.append((named, output, noise.bound))
            return {q: noised[q].new_tensor([output[q, a] for a in labels[q]]) for q in exact}

        with pytest.MonkeyPatch.context() as inner:
            inner.setattr(GaussianSum, "privatize", listen)
            return histograms(counter, ballots, listed)

    patch.setattr(votes, "noisy_count", count_units)
    patch.setattr(votes.Histograms, "count", count_votes)
    patch.setattr(votes.secrets, "choice", min)  # the same row of each unit in both


@pytest.mark.parametrize("kind", KINDS)
def test_a_neighbour_replays_from_the_raw_file_to_the_same_release(kind, tmp_path):
    export, experiment = KINDS[kind]
    tapes, folders, settings = [[], []], [tmp_path / "without", tmp_path / "with"], []
    for extreme, (tape, folder) in enumerate(zip(tapes, folders, strict=True)):
        with pytest.MonkeyPatch.context() as patch:
            listening(patch, tape, tapes[0] if extreme else None)
            params = init(folder, export(tmp_path / f"raw-{extreme}", extreme), experiment)
        assert "unconfirmed" not in dataset(params)
        settings.append(dataset(params) | {"paid_schema": None})
    assert settings[0] == settings[1]
    (without, *_), (with_one, *_) = (tape[0] for tape in tapes)
    assert with_one - without == 1
    assert len(tapes[0]) == len(tapes[1]) > 1
    for (first, _, bound), (second, _, _) in zip(tapes[0][1:], tapes[1][1:], strict=True):
        move = math.hypot(*(second.get(key, 0) - first.get(key, 0) for key in {*first, *second}))
        assert 1 <= move <= bound * (1 + 1e-9)

    first = record(folders[0])
    second = record(folders[1], frozen=first)
    for one, other in zip(first.sums, second.sums, strict=True):
        assert (flat(one) - flat(other)).norm() <= 0.5 * (1 + 1e-3)
    releases = [stages.contents(folder / "release/main") for folder in folders]
    for release in releases:
        stages.blank_identity(release)
    assert releases[0] == releases[1]
    assert not [word for word in RARE if word.encode() in b"".join(releases[1].values())]

    stated, _ = verify(folders[1] / "release/main")
    schema, training = charges(folders[1])
    assert stated.mechanisms == (*training.cost.mechanisms, *schema.cost.mechanisms)
    assert (2.95 < stated.epsilon <= 3, stated.declared, stated.spent_before.epsilon) == (
        True,
        (),
        0,
    )


def test_the_same_file_gets_the_same_schema_and_the_same_model_for_nothing(user_home, tmp_path):
    file = table(tmp_path, extreme=False)
    first, second = (dataset(init(tmp_path / name, file, QUICK)) for name in "ab")
    assert first == second
    assert (first["classes"], first["categories"]) == (["no", "yes"], {"tariff": ["flat", "timed"]})
    assert first["numbers"]["age"][0] <= 25 < 80 <= first["numbers"]["age"][1]
    for name in "ab":
        stages.run(tmp_path / name, "train", "release")
    assert [each.cost.kind for each in charges(tmp_path / "a")] == ["schema", "training"]
    card = (tmp_path / "b/release/main/README.md").read_text()
    assert "noised votes of the units found the data's population, classes, categories" in card


def test_values_that_are_given_or_confirmed_cost_nothing_and_the_card_says_so(tmp_path):
    file = table(tmp_path, extreme=False)
    given = {"population": 800, "classes": ["no", "yes"], "numbers": {"age": [0, 100]}}
    for name, keys in {"given": given, "confirmed": {"confirmed": True}}.items():
        init(folder := tmp_path / name, file, QUICK, **keys)
        assert not charges(folder)
        stages.run(folder, "train", "release")
        card = (folder / "release/main/README.md").read_text()
        assert "declared these settings to be public" in card
        assert "them: population, classes, numbers" in card

    params = init(folder := tmp_path / "edited", file, QUICK, population=800)
    dataset(params)["numbers"]["age"] = [0, 117]  # which no vote gives
    stages.run(stages.prepare(folder, params), "train", "release")
    assert verify(folder / "release/main")[0].declared == ("population", "numbers")


def test_too_few_units_for_the_classes_stop_init_for_nothing(user_home, dplib, tmp_path):
    rows = [(*row[:4], "huntington") if row[0] == "0077" else row for row in bills(100)]
    file = write(tmp_path / "export.csv", BILLS, rows * 50)
    said = dplib("init", tmp_path / "study", "--data", file, fails=True)
    assert "--set 'classes=[" in said
    assert "huntington" not in said
    assert not (tmp_path / "study").exists()
    assert not charges(tmp_path)


def test_what_no_vote_could_find_waits_unreleased_and_is_confirmed_for_nothing(tmp_path):
    file = write(tmp_path / "export.csv", BILLS, bills(60))
    params = init(folder := tmp_path / "study", file, QUICK, classes=["no", "yes"])
    assert {*dataset(params)["unconfirmed"]} >= {"numbers", "categories"}
    stages.run(folder, "train", "diagnose", "evaluate", "release", "report")
    assert not (folder / "release/main").exists()
    assert "The model is paid for, and waits" in (folder / "out/report/index.html").read_text()

    before = charges(folder)
    del dataset(params)["unconfirmed"]
    stages.run(stages.prepare(folder, params), "train", "release")
    assert [each.id for each in charges(folder)] == [each.id for each in before]
    assert verify(folder / "release/main")[0].declared == ("classes", "numbers", "categories")


def test_a_schema_serves_only_its_own_unit_and_leaves_something_to_train_on(tmp_path):
    params = init(folder := tmp_path / "study", table(tmp_path, False), QUICK, unit="none")
    with pytest.raises(InputError, match="leaves nothing to train on"):
        stages.run(
            stages.prepare(
                folder,
                params
                | {
                    "experiments": {
                        "main": params["experiments"]["main"]
                        | {"privacy": {"epsilon": 0.5, "delta": 1e-6}}
                    }
                },
            ),
            "train",
        )
    dataset(params)["unit"] = "customer"
    with pytest.raises(
        InputError, match="vote of each record, which does not protect each customer"
    ):
        stages.run(stages.prepare(folder, params), "train")


def test_a_register_read_daily_with_exports_is_found_by_its_votes(tmp_path):
    rising = count()
    rows = [(id, time.date(), next(rising) - 4000) for id, time, _ in readings(200, 30, 1440)]
    file = write(tmp_path / "export.csv", ["meter_id", "date", "kwh"], rows)
    params = init(tmp_path / "study", file)
    found = dataset(params)
    assert (found["frequency"], found["cumulative"], found["negative"]) == ("1d", True, "keep")
    assert "unconfirmed" not in found
    assert params["experiments"]["main"]["windows"] == {"context": "14d", "horizon": "7d"}


@pytest.mark.parametrize(
    ("draw", "widest"),
    [
        (lambda r: r.randint(1999, 2008), 60),
        (lambda r: r.gauss(37, 0.5), 6),
        (lambda r: r.gauss(-300, 40), 400),
        (lambda r: r.uniform(-1, 1), 3),
        (lambda r: r.lognormvariate(0, 1), 40),
        (lambda r: r.choice([0, 0, 0, 1]), 1.2),
    ],
)
def test_a_range_holds_nearly_all_values_and_little_else(tmp_path, monkeypatch, draw, widest):
    keys = (SecretStream(bytes([n])) for n in count())
    monkeypatch.setattr(votes, "SecretStream", keys.__next__)
    monkeypatch.setattr(votes, "noisy_count", lambda units, _: units)
    rng = random.Random(0)
    rows = [(round(draw(rng), 3), "ab"[n % 2]) for n in range(8000)]
    file = write(tmp_path / "export.csv", ["level", "label"], rows)
    add_own_data(tmp_path / "study", path=str(file), given={}, ask=None, confirmed=False)
    low, high = dataset(yaml.safe_load((tmp_path / "study/params.yaml").read_text()))["numbers"][
        "level"
    ]
    assert sum(low <= value <= high for value, _ in rows) > 0.95 * len(rows)
    assert high - low <= widest


def test_diagnosis_codes_among_numbers_are_no_column_of_numbers():
    codes = Column.all_of(
        ["diag"], [[*map(str, range(250, 700)), "V57", "V58", "E909", "V45", "E888"]]
    )
    assert not codes[0].is_number


REMARK = "a long remark about a matter of my own, number {}"
HOURS = [datetime(2024, 3, 11) + timedelta(hours=hour) for hour in range(72)]
# A header, everyone's rows, and those of one more unit.
SWAYING = {
    "a padded number": lambda: (BILLS, bills(1600), [("9999", "040", "0123", "flat", "yes")]),
    "a formula's error": lambda: (BILLS, bills(1600), [("9999", 40, "#DIV/0!", "flat", "yes")]),
    "codes among numbers": lambda: (
        BILLS,
        bills(1600),
        [("9999", f"V{n}", 100, "flat", "yes") for n in range(7)],
    ),
    "a broken count of rows": lambda: (
        ["seq", "age", "paid"],
        [(n, row[1], row[4]) for n, row in enumerate(bills(1600), 1)],
        [(5000, 40, "yes")],
    ),
    "many labels": lambda: (
        ["customer", "age", "label", "outcome"],
        [(*row[:2], row[3], row[4]) for row in bills(1600)],
        [("9999", 40, f"d{n}", "yes") for n in range(99)],
    ),
    "most of the rows, with remarks": lambda: (
        ["customer", "age", "remark", "paid"],
        [(*row[:2], "", row[4]) for row in bills(1600)],
        [("9999", 40, REMARK.format(n), "yes") for n in range(1601)],
    ),
    "a second text": lambda: (
        ["author", "note", "remark", "label"],
        [(id, note, "", label) for id, note, label in notes(600)],
        [("9999", "the pump read low on that day", REMARK.format(n), "low") for n in range(601)],
    ),
    "a time of 24:00": lambda: (
        ["meter_id", "timestamp", "kwh"],
        readings(140, 3),
        [("9999", time, 0.3) for time in (*HOURS[:-1], "2024-03-13 24:00:00")],
    ),
    "a class that never changes": lambda: (
        ["meter_id", "timestamp", "kwh", "class"],
        [(*row, "ab"[int(row[0]) % 2]) for row in readings(300, 2)],
        [("9999", HOURS[0] + timedelta(hours=n), n % 7, "a") for n in range(20_000)],
    ),
    "all the first rows": lambda: (
        ["meter_id", "timestamp", "kwh", "solar_kwh"],
        [(*row, 0) for row in readings(140, 3)],
        [("9999", HOURS[0] + timedelta(hours=n), 0.2, n % 7) for n in range(20_000)],
    ),
}


def proposed(folder, file):
    add_own_data(folder, path=str(file), given={}, ask=None, confirmed=False)
    return dataset(yaml.safe_load((folder / "params.yaml").read_text()))


@pytest.mark.parametrize("case", SWAYING)
def test_one_unit_changes_no_setting_that_needs_no_confirming(case, tmp_path):
    header, rows, own = SWAYING[case]()
    found = []
    for name, each in {"without": rows, "with": own + rows}.items():
        with pytest.MonkeyPatch.context() as patch:  # the same votes, so that only guesses differ
            patch.setattr(votes, "noisy_count", lambda units, _: round(units, -2))
            patch.setattr(GaussianSum, "privatize", lambda _, exact, stream: exact)
            found.append(proposed(tmp_path / name, write(tmp_path / f"{name}.csv", header, each)))
    for each in found:  # the ends of a range follow the votes, which are paid for
        each["numbers"] = [*each.get("numbers", ())]
    doubted = {key for each in found for key in each.get("unconfirmed", ())}
    differing = {key for key in {*found[0], *found[1]} if found[0].get(key) != found[1].get(key)}
    differing -= {"path", "paid_schema"}
    assert differing & doubted or not differing
    assert bool(doubted) == (case not in ("a padded number", "a formula's error"))


def test_a_name_among_the_meters_and_a_stray_windows_byte_wait_to_be_confirmed(tmp_path):
    draw = random.Random(0)
    for name, unconfirmed in {"Total": None, "Mrs Price": ["other_columns"]}.items():
        rows = [(time, *(round(draw.random(), 3) for _ in range(141))) for time in HOURS]
        file = write(tmp_path / "wide.csv", ["time", *(f"m{n}" for n in range(140)), name], rows)
        assert proposed(tmp_path / name, file).get("unconfirmed") == unconfirmed

    file = write(tmp_path / "notes.csv", ["author", "note", "label"], notes(600), encoding="cp1252")
    assert "unconfirmed" not in proposed(tmp_path / "windows", file)
    mixed = write(tmp_path / "mixed.csv", ["author", "note", "label"], notes(600))
    mixed.write_bytes(mixed.read_bytes() + "9999,the naïve pump read low,low\n".encode("cp1252"))
    assert proposed(tmp_path / "mixed", mixed)["unconfirmed"] == ["encoding"]


def test_the_votes_tell_amounts_from_codes_dates_and_counts_with_a_last_band(tmp_path):
    draw = random.Random(0)
    columns = {
        "weight": lambda: round(draw.gauss(70, 9), 1),
        "children": lambda: draw.choice(["0", "1", "2", "3+"]),
        "diag": lambda: draw.choice(["", "", "V"]) + str(draw.randint(300, 999)),
        "card": lambda: draw.randint(10**9, 10**10),
        "seen": lambda: draw.choice(["2024-01-05", "2024-02-05"]),
        "pets": lambda: draw.choice(["0", "1-2", "3+"]),
        "member": lambda: draw.choice(["yes", "no"]),
        "label": lambda: draw.choice("ab"),
    }
    rows = [(n, *(cell() for cell in columns.values())) for n in range(7000, 12_000)]
    found = proposed(tmp_path / "study", write(tmp_path / "in.csv", ["patient", *columns], rows))
    assert ([*found["numbers"]], "unconfirmed" in found) == (["weight"], False)
    counts = {"children": ["0", "1", "2", "3+"], "pets": ["0", "1-2", "3+"]}
    assert found["categories"] == counts | {"member": ["no", "yes"]}


def test_one_record_of_json_neither_orders_the_inputs_nor_adds_a_question(tmp_path):
    records = [dict(zip([*BILLS[:4], "label"], row, strict=True)) for row in bills(1600)]
    own = dict(reversed((records[0] | {"customer": "9999"}).items()))
    for name, first, unconfirmed in [("order", own, None), ("key", own | {"hiv": 1}, 2)]:
        file = tmp_path / f"{name}.jsonl"
        file.write_text("\n".join(map(json.dumps, [first, *records])))
        found = proposed(tmp_path / name, file)
        assert [*found["numbers"]] == ["age", "kwh"]
        assert (len(found.get("unconfirmed", ())) or None) == unconfirmed


def test_a_label_that_the_order_of_keys_would_choose_waits_to_be_confirmed(tmp_path):
    for names, unconfirmed in {("mood",): None, ("sex", "smoker"): ["label"]}.items():
        records = (
            {"author": id, "note": note} | dict.fromkeys(names, label)
            for id, note, label in notes(600)
        )
        (file := tmp_path / f"{names[0]}.jsonl").write_text("\n".join(map(json.dumps, records)))
        assert proposed(tmp_path / names[0], file).get("unconfirmed") == unconfirmed


@pytest.mark.parametrize(
    "header",
    [["Zähler", "Datum", "Uhrzeit", "Verbrauch"], ["meter_id", "read_date", "read_time", "kw"]],
)
def test_usual_headers_of_readings_need_no_confirming(header, tmp_path):
    file = german(tmp_path / "export.csv", header, readings(140, 3))
    assert "unconfirmed" not in proposed(tmp_path / "study", file)
