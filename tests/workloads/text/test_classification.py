"""The classification workload through the real stages, and its release without dplib."""

import csv
import shutil
from contextlib import chdir

import numpy as np
import polars as pl
import pytest
import safetensors.torch
import torch
import transformers
from peft import PeftModel

import dplib as library
from dplib.data.splits import unit_id
from dplib.errors import InputError
from dplib.params.loading import Params
from dplib.release.folder import read_statement, verify, write_release
from dplib.stages.plan import planned
from dplib.stages.planning import Training
from dplib.stages.trained import ExperimentContext
from dplib.workloads.classification.text.config import ClassificationExperiment
from dplib.workloads.common.text.template import texts_of
from dplib.workspace.accounts import account_of
from dplib.workspace.ledgers import open_ledger
from tests.support import stages
from tests.support.workloads import MARKER_ID, NOTES, Case, note_rows, write_csv, write_notes
from tests.workloads.text.models import classifying, save_encoder
from tests.workloads.text.test_shortcuts import MASKED, TABLE, plain_logits, trained_a_little

CLASSES = ["low", "high", "=1+1"]
LABELLED = {key: value for key, value in NOTES.items() if key != "target"}
LABELLED |= {"label": "urgency", "classes": CLASSES}
CASE = Case({"workload": "classification", "evaluation": {}}, LABELLED, write_notes)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, saved):
    folder = tmp_path_factory.mktemp("classification")
    model = {"pretrained": saved("bert"), "max_input_tokens": 32}
    settings = CASE.params(model=model, repeats=2, release={"metrics_epsilon": 1})
    settings["datasets"]["records"]["public_path"] = "data/public.csv"
    public = [[f"{facts} {n}", label] for n, (_, facts, _, label) in enumerate(note_rows(12))]
    write_csv(folder / "data/public.csv", public, "facts,urgency")
    stages.run(stages.lay_out(folder, CASE, settings), "train", "evaluate", "release")
    return folder


def trained(folder):
    with chdir(folder):
        context = ExperimentContext(planned(), "main")
        return context.workload().from_weights(context.weights()), context.splits()


def test_the_scores_are_those_of_the_released_model_on_the_held_out_records(finished):
    _, splits = trained(finished)
    labels = splits["test"]["label"].to_numpy()
    logits = library.load(finished / "release/main").model(splits["test"]["input_0"].to_list())
    metrics, scores, attack, examples = (
        stages.read(finished, f"out/evaluate/main/{name}.json")
        for name in ("metrics", "scores", "membership", "examples")
    )
    nll = torch.nn.functional.cross_entropy(logits, torch.tensor(labels).long())
    assert metrics["nll"] == pytest.approx(nll.item(), abs=1e-4)
    assert metrics["accuracy"] == pytest.approx(np.mean(logits.argmax(1).numpy() == labels))
    commonest = np.bincount(splits["train"]["label"]).argmax()
    assert metrics["majority_accuracy"] == pytest.approx(np.mean(labels == commonest))
    assert [*scores["methods"]] == ["model", "majority", "zero_shot", "public_only", "logistic"]
    assert (scores["public_records"], scores["classes"]) == (len(splits["public"]), CLASSES)
    assert attack["members"] == splits["train"]["unit"].n_unique()
    assert examples == []


def test_the_head_is_standardized_on_the_public_records_alone(finished):
    model, splits = trained(finished)
    untuned = classifying(["facts"], pretrained=model.network.name_or_path, max_input_tokens=32)
    states, head = untuned.build().pooled(texts_of(splits["public"])), model.module.head
    features = (states - head.centre) * head.scale
    assert features.mean(0).norm() < 1e-4
    assert features.norm(dim=1).mean() == pytest.approx(1, abs=1e-4)


def test_the_release_verifies_covers_its_head_and_holds_no_record(finished, tmp_path):
    release = shutil.copytree(finished / "release/main", tmp_path / "release")
    statement, _ = verify(release)
    assert {name: mean.cap for name, mean in statement.metrics.items()} == {"accuracy": 1, "nll": 5}
    assert not any(MARKER_ID.encode() in each for each in stages.contents(release).values())
    with pytest.raises(InputError, match="a list of texts"):
        library.load(release).model("a bare text")
    (release / "head.safetensors").write_text("{}")
    with pytest.raises(InputError, match=r"'head\.safetensors' was altered"):
        library.load(release)


def test_the_adapter_folder_opens_with_peft(finished, saved):
    base, tokens = transformers.AutoModel.from_pretrained(saved("bert")), torch.tensor([[2, 9, 3]])
    before = base(tokens).last_hidden_state
    after = PeftModel.from_pretrained(base, finished / "release/main/adapter")(tokens)[0]
    assert torch.allclose(after, trained(finished)[0].network(tokens)[0], atol=1e-5)
    assert not torch.allclose(after, before, atol=1e-3)


def test_the_adapters_config_does_not_depend_on_the_order_of_a_set(finished):
    modules = stages.read(finished, "release/main/adapter/adapter_config.json")["target_modules"]
    assert len(modules) > 3
    assert modules == sorted(modules)


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        ("distilbert", {}),
        ("bert", {"tune_all": True}),
        ("roberta", MASKED),
        ("gpt2", {"pooling": "mean"}),
        ("llama", {"lora": None}),
        ("qwen3", {"prompt": "Is '{second}' in {first}?\n"}),
        (None, {"fresh": {"width": 8}}),
    ],
    ids=str,
)
def test_the_cards_own_lines_give_the_same_logits_without_dplib(
    finished, saved, architecture, keys, tmp_path
):
    workload = classifying(pretrained=architecture and saved(architecture), **keys)
    model, record = trained_a_little(workload), ("pump is low", "on a monday")
    release, claim = tmp_path / "release", read_statement(finished / "release/main")
    write_release(release, *workload.export(workload.weights(model)), claim)
    lines = (release / "README.md").read_text().partition("    # In Python")[2].splitlines()[1:]
    names = {"transformers": transformers, "safetensors": safetensors, "texts": record}
    exec("\n".join(line.strip() for line in lines).replace("FOLDER", str(release)), names)
    expected = plain_logits(model, record)
    assert torch.allclose(names["logits"], expected, atol=1e-4)
    loaded = library.load(release).model(*([text, "x"] for text in record))
    assert torch.allclose(loaded[0], expected, atol=1e-4)


def test_predict_writes_a_label_and_probabilities_for_each_record_in_order(
    finished, tmp_path, dplib
):
    model, _ = trained(finished)
    with torch.no_grad():
        model.module.head.bias[2] = 100  # so that the class named like a formula is predicted
    with chdir(finished):
        workload = ExperimentContext(planned(), "main").workload()
    release, claim = tmp_path / "release", read_statement(finished / "release/main")
    write_release(release, *workload.export(workload.weights(model)), claim)
    texts = ["pump; low", "oven; high; monday", "x" * 99, "pump; low"]
    write_csv(tmp_path / "new.csv", [[each] for each in texts], header="facts")

    assert "1 of 4 inputs" in dplib("predict", release, "new.csv", "-o", "o.csv", cwd=tmp_path)
    header, *rows = csv.reader((tmp_path / "o.csv").read_text().splitlines())
    assert header == ["label", "p_low", "p_high", "p_=1+1"]
    assert [row[0] for row in rows] == ["'=1+1"] * 4
    expected = torch.stack([plain_logits(model, (text,)).log_softmax(0) for text in texts])
    written = torch.tensor([[*map(float, row[1:])] for row in rows])
    assert torch.allclose(written.log(), expected, atol=1e-4)
    refusal = dplib("generate", release, "new.csv", "-o", "o.csv", cwd=tmp_path, fails=True)
    assert "does not write text" in refusal


def test_the_labels_of_single_records_follow_the_order_of_their_units():
    table = TABLE.with_columns(unit=pl.col("input_0"))
    workload = classifying(pretrained=None, fresh={"width": 8})
    objective = workload.objective(workload.build(), table)
    label_of = {unit_id(unit): label for unit, label in table.select("unit", "label").rows()}
    assert objective.labels.tolist() == [label_of[each] for each in objective.records.unit_ids]


def test_a_fresh_model_learns_public_data_and_shows_some_of_it(tmp_path):
    model = {"pretrained": "none", "fresh": {"width": 16, "depth": 1}, "pooling": "mean"}
    evaluation = {"attack_records": 0}
    settings = CASE.params(model=model, training={"steps": 40}, evaluation=evaluation)
    settings["experiments"]["main"]["privacy"] = "none"
    settings["datasets"]["records"] |= {"budget": None, "public": True, "population": None}
    stages.run(stages.lay_out(tmp_path, CASE, settings, units=200), "train", "evaluate")
    metrics, attack, examples = (
        stages.read(tmp_path, f"out/evaluate/main/{name}.json")
        for name in ("metrics", "membership", "examples")
    )
    assert metrics["accuracy"] > 0.2 + metrics["majority_accuracy"]
    assert metrics["public_only_accuracy"] is attack is None
    assert [[*each] for each in examples] == [["input", "label", "predicted"]] * 5


@pytest.mark.parametrize(
    ("architecture", "keys", "message"),
    [
        ("bert", {"pretrained": "./no/such/folder"}, "cannot be loaded"),
        ("roberta", {"max_input_tokens": 65}, "reads at most 64 tokens"),
        ("bert", {"lora": {"modules": "valeu"}}, "did you mean 'value'"),
        ("bert", {"lora": {"rank": 2}, "tune_all": True}, "set `lora: none`"),
        ("bert", {"prompt": "{fact}{mask}"}, "did you mean 'facts'"),
        ("bert", {"prompt": "no place"}, "should have {facts} once"),
        ("bert", {"prompt": "{facts}{mask}{mask}"}, "should have {mask} once"),
        ("bert", {"prompt": "[MASK]{facts}{mask}"}, "the mask token once"),
        ("bert", {"prompt": "{facts}" + "long" * 9}, "the prompt alone has 38 tokens"),
        ("bert", {"pooling": "mask"}, "needs a `prompt`"),
        ("gpt2", {"prompt": "{facts}{mask}"}, "has no mask token"),
        ("gpt2", {"pooling": "first"}, "has not seen the text"),
    ],
)
def test_a_bad_model_or_prompt_is_refused_before_any_charge(
    saved, architecture, keys, message, tmp_path
):
    model = {"pretrained": saved(architecture), "max_input_tokens": 32} | keys
    with pytest.raises(InputError, match=message):
        stages.run(stages.lay_out(tmp_path, CASE, CASE.params(model=model), units=20), "train")
    assert stages.count_charges(tmp_path) == 0


@pytest.mark.parametrize("architecture", ["fnet", "convbert"])
def test_a_frozen_model_that_reads_padding_is_refused_before_any_charge(architecture, tmp_path):
    folder = save_encoder(tmp_path / "model", architecture)
    params = CASE.params(model={"pretrained": folder, "max_input_tokens": 32, "lora": "none"})
    workspace = stages.lay_out(tmp_path, CASE, params, units=20)
    with pytest.raises(InputError, match="reads the padding"):
        stages.run(workspace, "train")
    with chdir(workspace):
        assert not open_ledger(planned()).balance(account_of(planned(), "records")).charges


def test_a_model_with_an_encoder_and_a_decoder_is_refused(saved, tmp_path):
    folder = shutil.copytree(saved("bert"), tmp_path / "both")
    config = transformers.T5Config(vocab_size=261, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    transformers.T5Model(config).save_pretrained(folder)
    with pytest.raises(InputError, match="not a whole encoder or causal model"):
        classifying(pretrained=str(folder)).build()


def test_the_default_rate_follows_what_is_tuned_and_a_federated_server_keeps_its_own():
    def rate(**keys):
        least = {"dataset": "a", "workload": "classification", "privacy": "none"}
        return ClassificationExperiment.model_validate(least | keys).training.learning_rate

    full = {"tune_all": True}
    assert rate(model=full) < rate(model={"pretrained": "none"}) < rate()
    assert rate(model=full, federated={}, training={"optimizer": "sgd"}) == 1


def test_a_head_scores_each_unit_as_if_alone_and_encodes_it_once(saved, tmp_path, monkeypatch):
    workload = classifying(["facts"], pretrained=saved("bert"), lora="none", max_input_tokens=32)
    model = workload.with_cache(tmp_path).build()
    torch.nn.init.normal_(model.module.head.weight)
    units = [[("oven high",), ("the pump was very low on monday",)], [("oven high",)], [("a",)]]
    model.pooled([record for unit in units for record in unit])  # which rounds in its own way
    with torch.no_grad():
        alone = torch.cat([model.module([text for (text,) in unit]) for unit in units])
    assert torch.equal(model.logits_apart(units), alone)
    monkeypatch.setattr(type(model.module.backbone), "forward", None)
    assert torch.equal(model.logits_apart(units[1:]), alone[2:])


@pytest.mark.parametrize("lora", ["none", {}])
def test_local_steps_meet_features_that_no_other_client_has_rounded(saved, tmp_path, lora):
    model = {"pretrained": saved("bert"), "max_input_tokens": 32, "lora": lora}
    params = Params.model_validate(CASE.params(model=model, federated={"local_steps": 2}))
    texts = [*("a b c d e f g h"[: 2 * n + 1] for n in range(8)), "z " * 30]
    table = pl.DataFrame({"input_0": texts, "label": 0})

    def states(cache, table):
        workload = Training(params, "main", lambda: None, tmp_path / cache).workload
        workload.with_cache(tmp_path / cache).build().batch(table)  # as another experiment would
        return workload.build().batch(table)["states"][:8, :10]

    assert torch.equal(states("without", table[:8]), states("with", table))
