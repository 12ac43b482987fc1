"""The manual's factories for tables, texts and images, and the networks that are refused."""

import sys
from contextlib import chdir
from dataclasses import replace
from hashlib import sha256

import numpy as np
import polars as pl
import pytest
import torch

import dplib as library
from dplib.errors import InputError
from dplib.params.fields import parse
from dplib.params.loading import Params
from dplib.pyfunc import PyfuncModel
from dplib.registry import workload_of
from dplib.release.folder import verify
from dplib.workloads.common.own.tokens import HashedWords
from tests.manual import blocks
from tests.support import stages
from tests.support.workloads import OWN_MODELS, WORKLOADS

EXAMPLES = {code.split()[1]: code for code in blocks("docs/reference/own-model.md", "python")}
BROKEN = """
import torch
from torch import nn

class Net(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return {}

def build(shape):
    return {}
"""
NET = "Net(shape.features, shape.outputs)"


def forget():
    for name in (*EXAMPLES, "broken.py"):
        sys.modules.pop(name.removesuffix(".py"), None)


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    forget()
    yield
    forget()


@pytest.mark.parametrize("name", ["table", "table-amounts", "images", "text"])
def test_each_example_is_trained_released_and_run_only_when_named(
    name, tmp_path, dplib, monkeypatch
):
    case = OWN_MODELS[name]
    factory, is_classifier = case.experiment["workload"], case.dataset["classes"]
    module, headline = factory.partition(":")[0], "accuracy" if is_classifier else "rmse"
    params = case.params(require={headline: {"at_least": 0}})
    stages.run(stages.lay_out(tmp_path, case, params), "train", "evaluate", "release")
    folder, file = tmp_path / "release/main", case.dataset["path"]
    assert verify(folder)[0].epsilon > 0
    assert stages.count_charges(tmp_path) == 1
    digest = sha256(EXAMPLES[f"{module}.py"].encode()).hexdigest()
    assert stages.read(folder, "config.json")["code"] == {module: digest}
    assert f"--workload {factory}" in (folder / "README.md").read_text()

    forget()
    predict = ["predict", folder, file, "-o", "out.csv"]
    score = [
        "evaluate",
        folder,
        file,
        "--json",
        *["--labels", "data/records.csv"] * (name == "images"),
    ]
    for command in (predict, score):
        assert f"add --workload {factory}" in dplib(*command, cwd=tmp_path, fails=True)
    with chdir(tmp_path):
        for load in (library.load, PyfuncModel):
            with pytest.raises(InputError, match=factory):
                load(folder)
    assert module not in sys.modules

    dplib(*predict, "--workload", factory, cwd=tmp_path)
    assert f'"{headline}"' in dplib(*score, "--workload", factory, cwd=tmp_path)
    written = pl.read_csv(tmp_path / "out.csv")
    column = "p_high" if is_classifier else "q95"
    monkeypatch.setenv("DPLIB_WORKLOAD", factory)
    with chdir(tmp_path):
        params = Params.model_validate(params)
        shape = workload_of(params.datasets["records"], params.experiments["main"]).shape()
        fresh = sys.modules[module].build(shape, **case.experiment["options"])
        for release in (PyfuncModel(folder).get_raw_model(), library.load(folder, fresh)):
            assert release.predict(file)[column].to_numpy() == pytest.approx(written[column], 1e-5)
        if name == "text":  # the user's own instance has the trained weights
            texts = pl.read_csv(file)["note"].to_list()
            ids = HashedWords(shape.length, shape.vocab_size)([[each] for each in texts])
            logits = fresh(ids.clamp(min=0), ids >= 0).detach()
            assert logits.softmax(1)[:, 1].numpy() == pytest.approx(written[column], 1e-5)
            assert torch.equal(release.model(texts), logits)

    with (tmp_path / f"{module}.py").open("a") as code:
        code.write("# edited\n")
    assert "has been edited" in dplib(*predict, "--workload", factory, cwd=tmp_path, fails=True)


def test_the_report_and_the_history_are_those_of_the_labels_workload(tmp_path):
    folder = stages.lay_out(tmp_path, OWN_MODELS["text-amounts"])
    stages.run(folder, "train", "diagnose", "evaluate", "release", "report")
    assert "Ridge, not private" in (folder / "out/report/index.html").read_text()
    history = stages.read(folder, ".dplib/history/main.json")
    assert history["problem"] is None
    assert "rmse" in history["points"][0]["methods"]["model"]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    case = replace(WORKLOADS["table"], experiment={"workload": "broken:build", "evaluation": {}})
    return stages.lay_out(tmp_path_factory.mktemp("broken"), case, units=20)


@pytest.mark.parametrize(
    ("returned", "built", "remedy"),
    [
        ("y[:, 0]", NET, r"shape \(rows, 2\), and returns one of shape \(rows\)\. End it with"),
        ("y.squeeze()", NET, r"returns one of shape \(not rows\)"),
        ("y, y", NET, "returns a tuple"),
        ("y.detach()", NET, "no trainable parameter that reaches"),
        ("y", "Net(99, 2)", r"fails on made-up rows of shape \(rows, 5\)\. Size its layers"),
        ("y - y.mean(0)", NET, r"rest of the batch, through .*\(Net\)\. Compute each"),
        ("y", f"nn.Sequential({NET}, nn.BatchNorm1d(2))", "Use GroupNorm or LayerNorm"),
    ],
)
def test_a_wrong_network_is_refused_before_any_charge(table, returned, built, remedy, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (table / "broken.py").write_text(BROKEN.format(returned, built))
    with pytest.raises(InputError, match=remedy):
        stages.run(table, "train")
    assert stages.count_charges(table) == 0


def test_dropout_acts_in_training_and_never_in_scoring(table, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (table / "broken.py").write_text(BROKEN.format("y", f"nn.Sequential({NET}, nn.Dropout())"))
    params = Params.model_validate(stages.read(table, "params.yaml"))
    workload = workload_of(params.datasets["records"], params.experiments["main"])
    rows = pl.read_parquet(table / "out/validate/records/train.parquet")
    with chdir(table):
        model = workload.build()
    assert workload.shape().feature_names == (
        "dose",
        "dose missing",
        "ward=a",
        "ward=b",
        "ward missing",
    )
    assert (workload.objective(model, rows).model(workload.inputs(rows)) == 0).any()
    assert workload.outputs(model, rows).all()


@pytest.mark.parametrize(
    ("case", "keys", "remedy"),
    [
        (OWN_MODELS["table"], {"model": {"name": "mlp"}}, "arguments in `options`"),
        (OWN_MODELS["table"], {"require": {"rmse": 1, "accuracy": 90}}, "write 90% as 0.9"),
        (
            WORKLOADS["generation"],
            {"workload": "a:b", "model": "none", "evaluation": {}},
            "predicts a `label`",
        ),
    ],
)
def test_settings_that_do_not_suit_a_factory_get_their_remedy(case, keys, remedy):
    with pytest.raises(InputError, match=remedy):
        parse(Params, case.params(**keys), "params.yaml")


def test_a_records_ids_do_not_depend_on_the_other_records():
    tokens, records = HashedWords(8, 64), [["Hello, World", "x"], ["中文 " * 9, "hello"]]
    rows = tokens(records)
    assert torch.equal(rows, torch.cat([tokens([each]) for each in records]))
    assert rows[0, 1] == rows[1, 5]
    assert tokens.count_cut(records) == 1
    assert np.flatnonzero(rows[0] == 1).tolist() == [0, 4]
    assert (rows[0] >= 0).sum() == 6


def test_a_release_carries_a_pretrained_tokenizer_and_refuses_one_that_changed(tmp_path):
    from dplib.workloads.common.text.models import byte_tokenizer

    case, tokenizer = OWN_MODELS["text"], byte_tokenizer()
    tokenizer.save_pretrained(tmp_path / "bytes")
    params = case.params(tokenizer={"pretrained": "bytes", "max_length": 16})
    stages.run(stages.lay_out(tmp_path, case, params, units=20), "train", "release")
    tokenizer.add_tokens(["urgent"])
    tokenizer.save_pretrained(tmp_path / "bytes")
    with pytest.raises(InputError, match="has changed since this training"):
        stages.run(tmp_path, "evaluate")
    with chdir(tmp_path):
        model, statement = library.load("release/main", workload="text_model:build")
    assert "tokenizer.json" in statement.files
    assert any("vocabulary" in each for each in statement.not_covered)
    assert model.read([["urgent"]])[0, :7].tolist() == [*byte_tokenizer().encode("urgent"), -1]
