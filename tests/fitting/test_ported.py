"""Each script in examples/ported runs beside the original from which it was ported."""

import difflib
import runpy
import sys

import pytest
import torch
import transformers

from dplib.release.folder import read_statement, verify
from tests.support.workloads import EXAMPLES

PORTED = EXAMPLES / "ported"
RELEASES = {"images": "digits-release", "lstm": "reviews-release", "lora": "reviews-release"}


@pytest.mark.parametrize("name", RELEASES)
def test_the_port_adds_or_changes_at_most_five_lines(name):
    texts = ((PORTED / f"{name}{end}.py").read_text() for end in ("", "_private"))
    plain, private = ([line for line in text.splitlines() if line] for text in texts)
    edits = difflib.SequenceMatcher(a=plain, b=private, autojunk=False).get_opcodes()
    assert 0 < sum(max(b - a, d - c) for kind, a, b, c, d in edits if kind != "equal") <= 5


def save_tiny_bert(folder):
    words = {word for line in (folder / "reviews-train.csv").open() for word in line[:-3].split()}
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(words)]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(vocabulary)})
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(vocabulary), num_hidden_layers=1, initializer_range=0.1, **sizes
    )
    for part in (tokenizer, transformers.BertModel(config)):
        part.save_pretrained(folder / "tiny")


@pytest.mark.parametrize("name", RELEASES)
def test_both_learn_and_the_private_one_verifies(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, "tiny"])
    runpy.run_path(str(PORTED / "sample_data.py"))
    torch.manual_seed(0)
    save_tiny_bert(tmp_path)
    accuracies = []
    for end in ("", "_private"):
        torch.manual_seed(0)
        runpy.run_path(str(PORTED / f"{name}{end}.py"))
        accuracies.append(float(capsys.readouterr().out.split()[-1]))
    print(accuracies, file=sys.__stderr__)
    assert min(accuracies) > 0.65
    verify(tmp_path / RELEASES[name])
    assert read_statement(tmp_path / RELEASES[name]).epsilon == pytest.approx(3, abs=0.01)
