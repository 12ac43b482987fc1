"""Each script in examples/ported runs beside the original from which it was ported."""

import difflib
import runpy
import sys

import pytest
import torch
import transformers
from torch.utils.data import DataLoader

from dplib.release.folder import read_statement, verify
from tests.manual import blocks
from tests.support.workloads import EXAMPLES

PORTED = EXAMPLES / "ported"
RELEASES = {"images": "digits-release", "lstm": "reviews-release", "lora": "reviews-release"}


@pytest.mark.parametrize("name", RELEASES)
def test_the_port_adds_or_changes_at_most_five_lines(name):
    texts = ((PORTED / f"{name}{end}.py").read_text() for end in ("", "_private"))
    plain, private = ([line for line in text.splitlines() if line] for text in texts)
    edits = difflib.SequenceMatcher(a=plain, b=private, autojunk=False).get_opcodes()
    assert 0 < sum(max(b - a, d - c) for kind, a, b, c, d in edits if kind != "equal") <= 5


def save_tiny_bert(folder, verdicts):
    """In place of pre-training, words of praise and of blame point opposite ways."""
    words = {word for line in (folder / "reviews-train.csv").open() for word in line[:-3].split()}
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(words)]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(vocabulary)})
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(vocabulary), num_hidden_layers=1, initializer_range=0.2, **sizes
    )
    model, direction = transformers.BertModel(config), torch.randn(32)
    for sign, alike in zip((-1, 1), verdicts, strict=True):
        ids = tokenizer.convert_tokens_to_ids(alike)
        model.embeddings.word_embeddings.weight.data[ids] = sign * direction
    for part in (tokenizer, model):
        part.save_pretrained(folder / "tiny")


@pytest.mark.parametrize("name", RELEASES)
def test_both_learn_and_the_private_one_verifies(name, tmp_path, monkeypatch, capsys, fixed_key):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, "tiny"])
    sample_data = runpy.run_path(str(PORTED / "sample_data.py"))
    torch.manual_seed(0)
    save_tiny_bert(tmp_path, sample_data["VERDICTS"])
    accuracies = []
    for end in ("", "_private"):
        torch.manual_seed(0)
        runpy.run_path(str(PORTED / f"{name}{end}.py"))
        accuracies.append(float(capsys.readouterr().out.split()[-1]))
    assert min(accuracies) > 0.65
    verify(tmp_path / RELEASES[name])
    assert read_statement(tmp_path / RELEASES[name]).epsilon == pytest.approx(3, abs=0.01)


def test_the_python_guide_runs_and_so_does_its_port_from_opacus(tmp_path, monkeypatch, user_home):
    monkeypatch.chdir(tmp_path)
    names = {"cross_entropy": torch.nn.functional.cross_entropy}
    exec("\n".join(blocks("docs/guides/python.md", "python")), names)
    assert names["account"].spent().runs == 1
    verify((tmp_path / "my-release").rename("first"))

    model, data = names["build"](), names["data"]
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    names |= {"model": model, "optimizer": optimizer, "loader": DataLoader(data, batch_size=200)}
    exec(blocks("docs/guides/from-opacus.md", "python")[-1], names)
    x, y = data.tensors
    assert (model(x).argmax(1) == y).float().mean() > 0.9
    verify(tmp_path / "my-release")
