import csv
import json
import lzma

import pytest

from dplib.data.public.sources import fetch
from dplib.data.text.reader import read_inputs
from tests.support.readers import read_text

E2E = {"input": "mr", "target": "ref"}
DART = {"input": "tripleset", "target": "text", "empty": "skip"}
SAMSUM = {"input": "dialogue", "target": "summary", "empty": "skip"}
SST2 = {"input": "sentence", "label": "label", "classes": [0, 1]}
QNLI = {
    "input": ["question", "sentence"],
    "label": "label",
    "classes": ["entailment", "not_entailment"],
}
MNLI = {
    "input": ["premise", "hypothesis"],
    "label": "label",
    "classes": ["entailment", "neutral", "contradiction"],
}
GLUE_MNLI = MNLI | {"input": ["sentence1", "sentence2"], "label": "gold_label"}


@pytest.mark.parametrize(
    ("recipe", "keys", "sizes"),
    [
        ("e2e", E2E, {"train": 42_061, "dev": 4_672, "test": 4_693}),
        ("dart-paper", DART, {"train": 62_659, "dev": 6_980, "test": 12_551}),
        ("sst2-study", SST2, {"train": 67_349, "dev": 872}),
        ("qnli", QNLI, {"train": 9_999, "dev": 5_463}),
        ("mnli", MNLI, {"train": 9_999, "dev": 9_815}),
        ("samsum", SAMSUM, {"train": 14_731, "dev": 818, "test": 819}),
    ],
)
def test_a_recipes_files_have_the_published_sizes(real_data, texts, tmp_path, recipe, keys, sizes):
    assert bool(fetch(recipe, tmp_path, real_data)) == (recipe in ("qnli", "mnli"))
    splits = (tmp_path / recipe.partition("-")[0]).iterdir()
    assert {side.name: read_text(texts(side, **keys))[0].height for side in splits} == sizes


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("e2e/devset.csv.xz", E2E),
        ("qnli/dev.tsv.xz", QNLI),
        ("mnli/train_sample_glue_layout.tsv.xz", GLUE_MNLI),
        ("samsum/val.json.xz", SAMSUM),
    ],
)
def test_every_cell_agrees_with_the_standard_library(real_data, texts, name, keys):
    glue = {"delimiter": "\t", "quoting": csv.QUOTE_NONE} if ".tsv" in name else {}
    with lzma.open(real_data / name, "rt", encoding="utf-8") as file:
        rows = json.load(file) if ".json" in name else [*csv.DictReader(file, **glue)]
    dataset = texts(real_data / name, **keys)
    table, _ = read_text(dataset)
    for position, column in enumerate(dataset.input):
        expected = [row[column].strip().replace("\r\n", "\n") for row in rows]
        assert table[f"input_{position}"].to_list() == expected
    if dataset.label:
        assert [*table["label"]] == [dataset.classes.index(row[dataset.label]) for row in rows]
    else:
        assert [*table["target"]] == [row[dataset.target].strip() for row in rows]


@pytest.mark.parametrize(
    ("name", "keys", "rows"),
    [
        ("e2e/testset.csv.xz", E2E, 630),
        ("e2e/src1_test.txt.xz", E2E, 4_693),
        ("dart/dart-v1.1.1-full-dev.json.xz", DART, 2_768),
        ("dart/dart-v1.1.1-full-test.xml.xz", DART, 5_097),
    ],
)
def test_inputs_have_a_row_for_each_entry(real_data, texts, name, keys, rows):
    assert read_inputs(real_data / name, texts("", **keys).format).shape == (rows, 1)


@pytest.mark.parametrize(
    ("name", "keys", "labels"),
    [
        ("sst2/dev.tsv", SST2, [428, 444]),
        ("qnli/train_sample.tsv.xz", QNLI, [5_027, 4_972]),
        ("mnli/dev_matched.jsonl.xz", MNLI, [3_479, 3_123, 3_213]),
        ("mnli/train_sample_glue_layout.tsv.xz", GLUE_MNLI, [160, 160, 160]),
        (
            "mnli/mismatched_sample_tokenized.tsv.xz",
            MNLI | {"columns": ["label", "premise", "hypothesis"]},
            [346, 319, 335],
        ),
    ],
)
def test_each_label_has_its_published_count(real_data, texts, name, keys, labels):
    table, _ = read_text(texts(real_data / name, **keys))
    assert table["label"].sort().unique_counts().to_list() == labels


@pytest.mark.parametrize(("name", "sizes"), [("valid", (4_672, 547)), ("test", (4_693, 630))])
def test_the_prefix_tuning_files_have_their_published_inputs(real_data, texts, name, sizes):
    table, _ = read_text(texts(real_data / f"e2e/src1_{name}.txt.xz", **E2E))
    assert (table.height, table["input_0"].n_unique()) == sizes
