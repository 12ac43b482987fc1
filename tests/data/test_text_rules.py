import random

import polars as pl
import pytest
from pydantic import ValidationError

from dplib.data.quality import DESCRIPTIONS
from dplib.data.records import digest_records, summarize_records
from dplib.data.simulated import samples
from dplib.data.simulated.samples import simulate_notes
from dplib.data.text.reader import READER
from dplib.errors import InputError
from tests.support.readers import read_text, splits_of

NOTES = [",".join(record) for record in simulate_notes(150, seed=0)]
EITHER_UNIT = pytest.mark.parametrize("unit", ["author", None])


def as_csv(lines):
    return "\n".join(["author,facts,note,urgency", *lines, ""])


def shuffled(lines):
    return random.Random(0).sample(lines, len(lines))


def split(dataset):
    return splits_of(dataset)


def shared_marks(first, second):
    return set.intersection(
        *(set(READER.identity(each, read_text(each)[0])) for each in (first, second))
    )


@EITHER_UNIT
def test_the_order_of_rows_changes_nothing(texts, unit):
    lines = NOTES + [f"{line}er" for line in NOTES[:30]]  # copies, in other groups
    first = split(texts(as_csv(lines), unit=unit, group="urgency"))
    second = split(texts(as_csv(shuffled(lines)), unit=unit, group="urgency"))
    assert [*first] == ["train", "test"]
    assert all(first[side].equals(second[side]) for side in first)


@EITHER_UNIT
@pytest.mark.parametrize("dropped", [0, 7, -1])
def test_removing_a_record_changes_no_other_unit_or_side(texts, unit, dropped):
    def placed(lines):
        splits = split(texts(as_csv(lines), unit=unit))
        return {(side, *row) for side, part in splits.items() for row in part.rows()}

    lines = [*NOTES, NOTES[0], NOTES[0]]
    whole = placed(lines)
    del lines[dropped]
    assert placed(lines) <= whole
    assert len(whole - placed(lines)) in ((0, 1) if unit else (1,))


@pytest.mark.parametrize(("unit", "together"), [("author", "unit"), (None, "input_0")])
def test_an_author_or_else_an_input_stays_on_one_side(texts, unit, together):
    splits = split(texts(as_csv(NOTES), unit=unit, split={"test_fraction": 0.4}))
    assert not set(splits["train"][together]) & set(splits["test"][together])
    assert 0.28 < splits["test"].height / len(NOTES) < 0.52


def test_a_split_with_an_empty_side_is_refused(texts):
    with pytest.raises(InputError, match="leaves no record"):
        split(texts(as_csv(NOTES[:1])))


def test_given_files_keep_their_sides_and_overlaps_are_counted(texts):
    test = texts("author,facts,note\nann,x,3\ncy,z,4\ncy,z,4\n", "test.csv").path
    public = texts("facts,note\ny,2\nx,9\n", "public.csv").path
    content = "author,facts,note\nann,x,1\nbo,y,2\n"
    dataset = texts(content, unit="author", test_path=test, public_path=public)
    table, quality = read_text(dataset)
    READER.validate(dataset, table)
    heights = {side: part.height for side, part in splits_of(dataset, table).items()}
    assert heights == {"train": 2, "test": 3, "public": 2}
    assert summarize_records(table) == {"units": 5, "rows": 7}
    assert quality["shared_authors"] == quality["shared_inputs"] == 1
    assert quality["public_overlap"] == quality["repeated_records"] == 1
    assert quality.keys() <= DESCRIPTIONS.keys()
    assert (dataset.training_share, dataset.paths[1:]) == (1, (test, public))
    assert not any("public.csv" in mark for mark in READER.identity(dataset, table))


def test_the_digest_sees_what_training_sees():
    table = pl.DataFrame({"unit": ["a"], "input_0": ["bc"], "target": ["d"]})
    assert digest_records(
        table.with_columns(pl.lit("g").alias("group:g")), "text"
    ) == digest_records(table, "text")
    moved = table.with_columns(input_0=pl.lit("b"), target=pl.lit("cd"))
    changed = [table.with_columns(pl.lit("x").alias(name)) for name in table.columns]
    assert len({digest_records(each, "text") for each in (table, moved, *changed)}) == 5


@pytest.mark.parametrize(
    "change",
    [
        {"label": pl.lit(2, pl.Int64)},
        {"input_0": pl.lit("")},
        {"input_0": pl.lit(None, pl.String)},
        {"input_0": pl.lit("SECRET" * 17_000)},
        {"side": pl.lit("SECRET")},
        {"unit": pl.lit("SECRET")},
        {"extra": pl.lit("SECRET")},
    ],
)
def test_validation_refuses_a_broken_table_without_quoting_it(texts, change):
    dataset = texts(as_csv(NOTES[:3]), label="urgency", classes=["low", "high"])
    table, _ = read_text(dataset)
    READER.validate(dataset, table)
    with pytest.raises(InputError, match="breaks its schema") as refusal:
        READER.validate(dataset, table.with_columns(**change))
    assert "SECRET" not in str(refusal.value)
    assert refusal.value.__context__ is None


@EITHER_UNIT
def test_a_superset_is_known_again(texts, unit):
    part = texts(as_csv(NOTES[:100]), "part.csv", unit=unit)
    assert shared_marks(part, texts(as_csv(NOTES), unit=unit))
    assert shared_marks(part, texts(as_csv(shuffled(NOTES)).upper(), unit=unit))


def test_short_records_are_known_again_when_every_author_has_written_more(texts):
    def lines(numbers):
        return [
            f"{i},{'what was asked ' * 2}{i}-{n},{'the answer ' * 3}{n}-{i},low" for i, n in numbers
        ]

    old = [(author, 0) for author in range(50)]
    new = sorted([*old, *((author, 1) for author in range(50))])
    first = texts(as_csv(lines(old)), "old.csv", unit="author")
    assert shared_marks(first, texts(as_csv(lines(new)), unit="author"))


@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.tsv", "\t")])
def test_two_stray_quotes_never_merge_several_authors_rows(texts, name, separator):
    content = as_csv(['a,oven,"hot she said', "b,pump,low", 'd,pipe,cut to 12"'])
    content = content.replace(",", separator)
    with pytest.raises(InputError, match=r"line 2.*`quoted: false`"):
        read_text(texts(content, name, unit="author"))
    heights = [read_text(texts(content, name, quoted=each))[0].height for each in (False, True)]
    assert heights == [3, 1]


def test_stray_quotes_are_noticed_around_rows_of_uneven_width(texts):
    content = as_csv(['a,"oven, hot","she said', "b,pump,low,low,", 'd,pipe,cut to 12"'])
    with pytest.raises(InputError, match="could be rows"):
        read_text(texts(content, unit="author"))


def test_one_stock_record_of_other_authors_ties_no_data_sets(texts):
    stock = "How do I reset my own password?,Use the link on the sign-in page.,low"
    first, second = (texts(as_csv([f"{who},{stock}"]), f"{who}.csv", unit="author") for who in "ab")
    assert not shared_marks(first, second)


def test_texts_are_known_again_in_another_order_and_role(texts):
    labels = {"input": "note", "label": "urgency", "classes": ["low", "high"]}
    assert shared_marks(texts(as_csv(NOTES), "a.csv"), texts(as_csv(shuffled(NOTES)), **labels))
    long = [f"a,{'a long story ' * 6}{number},b,low" for number in range(3000)]
    assert shared_marks(texts(as_csv(long[:30]), "a.csv"), texts(as_csv(shuffled(long))))


@EITHER_UNIT
def test_short_texts_and_boilerplate_tie_no_data_sets(texts, unit):
    notice = "This message was removed by a moderator for breaking the rules of the forum."
    common = ["1,thanks,you are welcome,low", *(f"{i}x,{notice},ok,low" for i in range(5))]
    first, second = (
        texts(
            as_csv(common + [f"{i}x,{word} {i},{word},low" for i in range(40)]),
            f"{word}.csv",
            unit=unit,
        )
        for word in ("gas", "water")
    )
    assert not shared_marks(first, second)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"target": None}, "either `target`"),
        ({"label": "a", "classes": [0, 1], "target": "b"}, "not both"),
        ({"label": "a"}, "needs `classes`"),
        ({"label": "a", "classes": ["low", "LOW"]}, "each once"),
        ({"classes": [0, 1]}, "goes with `label`"),
        ({"unit": "facts"}, "different columns"),
        ({"test_path": "b", "split": {"seed": 1}}, "remove `split`"),
        ({"split": {"train_end": "2024-01-01"}}, "unknown key"),
        ({"public": False}, "budget"),
    ],
)
def test_settings_that_do_not_fit_are_refused(texts, keys, cause):
    with pytest.raises(ValidationError, match=cause):
        texts("", **keys)


def test_the_sample_notes_state_their_facts_and_mostly_their_urgency(texts, tmp_path):
    (tmp_path / "homes.csv.gz").touch()
    samples.write_samples(tmp_path)
    keys = {"input": ["facts", "note"], "label": "urgency", "classes": ["low", "high"]}
    table, _ = read_text(texts(tmp_path / "notes.csv.gz", unit="author", **keys))
    assert summarize_records(table) == {"units": 3000, "rows": pytest.approx(6000, rel=0.03)}
    for facts, note in table.select("input_0", "input_1").rows():
        appliance, _, day = facts.split("; ")
        assert appliance in note
        assert day in note
        assert (len(facts) <= 25, len(note) <= 45, note.isascii()) == (True, True, True)
    sounds_urgent = table["input_1"].str.contains("high|faulty|broken")
    assert 0.95 < (sounds_urgent == (table["label"] == 1)).mean() < 0.99
