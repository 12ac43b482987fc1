"""A record's tokens, against the tokenizer's own encoding."""

import pytest
from transformers import AutoTokenizer

from dplib.workloads.classification.text.config import ClassifierModel
from dplib.workloads.common.text.template import Template

PROMPT = "{first}? {mask}, {second}."


def template(folder, causal=False, columns=("first", "second"), **model):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return Template(tokenizer, ClassifierModel(**model), columns, causal), tokenizer


@pytest.mark.parametrize("architecture", ["bert", "roberta"])
@pytest.mark.parametrize("pair", [("ab", "cde"), ("a" * 30, "cde"), ("ab", "c" * 30), ("a" * 30,)])
def test_without_a_prompt_a_record_is_encoded_and_cut_as_its_tokenizer_would(
    saved, architecture, pair
):
    columns = ("first", "second")[: len(pair)]
    ours, tokenizer = template(saved(architecture), columns=columns, max_input_tokens=16)
    theirs = tokenizer(*pair, truncation=True, max_length=16, return_token_type_ids=True)
    [row] = ours.rows([pair])
    assert [*row.tokens] == theirs["input_ids"]
    assert [*row.types] == theirs["token_type_ids"]
    assert ours.count_cut([pair]) == row.is_cut == (len("".join(pair)) > 16)


def test_a_causal_model_reads_a_line_for_each_column_and_is_pooled_at_the_end(saved):
    ours, tokenizer = template(saved("gpt2"), causal=True)
    [row] = ours.rows([("ab", "cd")])
    assert (tokenizer.decode(row.tokens), row.position) == ("ab\ncd", 4)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (("ab", "cd"), "ab? <mask>, cd."),
        (("a" * 50, "cd"), "aaaaaaaaaaaaaa? <mask>, cd."),
        (("a" * 50, "c" * 60), "aaaaaaaa? <mask>, cccccccc."),
        (("{second}", "{mask}"), "{second}? <mask>, {mask}."),
    ],
)
def test_a_long_input_loses_its_end_and_the_prompt_stays_whole(saved, record, expected):
    ours, tokenizer = template(saved("roberta"), prompt=PROMPT, max_input_tokens=24)
    [row] = ours.rows([record])
    assert [*row.tokens] == tokenizer(expected)["input_ids"]
    assert row.tokens[row.position] == tokenizer.mask_token_id


@pytest.mark.parametrize("prompt", [None, PROMPT])
@pytest.mark.parametrize("architecture", ["bert", "roberta"])
def test_an_input_that_spells_out_a_special_token_stays_plain(saved, architecture, prompt):
    ours, tokenizer = template(saved(architecture), prompt=prompt)
    spelt, plain = ours.rows([(tokenizer.mask_token, tokenizer.sep_token), ("a", "b")])
    special = {*tokenizer.all_special_ids}.__contains__
    assert [*filter(special, spelt.tokens)] == [*filter(special, plain.tokens)]
    assert spelt.tokens[spelt.position] == plain.tokens[plain.position]
