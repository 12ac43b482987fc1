"""The generation workload through the real stages, from a user's files to what they may share."""

import csv
import json
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from ruamel.yaml import YAML

import dplib as library
from dplib import hub
from dplib.data.simulated.samples import write_samples
from dplib.errors import InputError
from dplib.params.loading import load_params
from dplib.release import lineage
from dplib.release.folder import read_statement, verify
from dplib.stages.plan import planned
from dplib.stages.trained import ExperimentContext
from dplib.workloads.generation.config import GenerationExperiment
from tests.support import stages
from tests.support.workloads import MARKER_ID, MARKER_VALUE, WORKLOADS, note_rows, write_csv
from tests.workloads.text.models import save_model

CASE = WORKLOADS["generation"]
BY_RECORD = {key: value for key, value in CASE.dataset.items() if key != "unit"}
LIMITS = {"max_input_tokens": 32, "max_target_tokens": 32}
TOKENS = [[5, 80, 13, 200, 7]]
PLAIN_LIBRARIES = f"""
import json, sys, torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
models = [AutoModelForCausalLM.from_pretrained(f"release/{{name}}") for name in ("full", "main")]
base = AutoModelForCausalLM.from_pretrained("base")
models.append(PeftModel.from_pretrained(base, "release/main/adapter"))
assert "dplib" not in sys.modules
ids = AutoTokenizer.from_pretrained("release/main")("oven \\u00a3")["input_ids"]
print(json.dumps([ids, *(model(torch.tensor({TOKENS})).logits.tolist() for model in models)]))
"""


def params(**model):
    return CASE.params(model={"pretrained": "base"} | LIMITS | model)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Adapters by Muon, and a full tuning whose unit is a record, with a report on both."""
    folder = tmp_path_factory.mktemp("generation")
    save_model(folder / "base")
    settings = params()
    settings["experiments"]["main"] |= {"study": "both"}
    settings["experiments"]["main"]["training"] = {
        "steps": 6,
        "optimizer": "muon_bc",
        "clipping": "per_matrix",
    }
    settings["experiments"]["main"]["evaluation"] = {"inputs": 4, "examples": ["<b>oven</b>"]}
    rows = [
        [f"row {number}", note.upper()[::-1]]
        for number, (_, _, note, _) in enumerate(note_rows(40))
    ]
    write_csv(folder / "data/rows.csv", rows, header="facts,note")
    settings["datasets"]["rows"] = BY_RECORD | {"path": "data/rows.csv", "population": 100}
    settings["experiments"]["full"] = {
        "extends": "main",
        "dataset": "rows",
        "model": {"lora": "none"},
        "training": {"optimizer": "adam_bc"},
        "repeats": 2,
    }
    stages.lay_out(folder, CASE, settings)
    for name in settings["experiments"]:
        stages.run(folder, "train", "diagnose", "evaluate", "release", name=name)
    stages.run(folder, "report")
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return Path(shutil.copytree(finished, tmp_path / "study"))


def trained(folder, name):
    with chdir(folder):
        context = ExperimentContext(planned(), name)
        return context.workload().from_weights(context.weights()), context.workload().build()


def logits(network):
    return network(torch.tensor(TOKENS)).logits.detach()


def test_plain_transformers_and_peft_give_the_same_logits_in_a_new_process(finished):
    printed = subprocess.check_output([sys.executable, "-c", PLAIN_LIBRARIES], cwd=finished)
    ids, *opened = json.loads(printed)
    for name, theirs in zip(("full", "main", "main"), opened, strict=True):
        tuned, untuned = trained(finished, name)
        assert torch.allclose(torch.tensor(theirs), logits(tuned.module), atol=1e-4)
        assert not torch.allclose(torch.tensor(theirs), logits(untuned.module), atol=1e-3)
    assert ids == tuned.tokenizer("oven \u00a3")["input_ids"]


def test_a_release_that_transformers_or_peft_opens_remembers_its_cost(finished, monkeypatch):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    monkeypatch.setattr(lineage, "_BY_VALUE", {})
    folder, base = (
        finished / "release/main",
        AutoModelForCausalLM.from_pretrained(finished / "base"),
    )
    statement, whole = read_statement(folder), AutoModelForCausalLM.from_pretrained(folder)
    assert not lineage.lineage_of(base)
    for model in (whole, PeftModel.from_pretrained(base, folder / "adapter")):
        [training] = lineage.lineage_of(model)
        assert (training.id, training.epsilon) == (statement.id, statement.epsilon)


def test_a_release_needs_neither_the_workspace_nor_the_model_it_began_from(copy, dplib):
    tuned, _ = trained(copy, "main")
    release = shutil.move(copy / "release/main", copy.parent / "shared")
    shutil.rmtree(copy)
    assert torch.allclose(logits(library.load(release).model), logits(tuned.module), atol=1e-4)

    inputs, output = (
        ["pump; low", "oven; high; monday", "x" * 99, "pump; low"],
        copy.parent / "o.csv",
    )
    cases = ["007", "7", "", "007"]
    write_csv(copy.parent / "new.csv", [*zip(inputs, cases, strict=True)], header="FACTS,case")
    options = ["-o", output, "--beams", 2, "--keep", "case"]
    printed = dplib("generate", release, copy.parent / "new.csv", *options)
    with output.open(newline="", encoding="utf-8") as file:
        rows = [*csv.DictReader(file)]
    assert [row["case"] for row in rows] == cases
    written = [row["text"].removeprefix("'") for row in rows]
    assert written == [text.removeprefix("'") for text in tuned.write(inputs, beams=2)]
    assert "1 of 4 inputs" in printed
    assert "does not forecast" in dplib(
        "forecast", release, copy.parent / "new.csv", "-o", output, fails=True
    )


def test_the_statement_names_the_unit_and_what_pretraining_learnt(finished):
    statements = [verify(finished / "release" / name)[0] for name in ("main", "full")]
    assert [each.unit for each in statements] == ["author", "record"]
    caveats = [" ".join(each.not_covered) for each in statements]
    assert "pretrained model" in caveats[0]
    assert ["several targets" in each for each in caveats] == [False, True]


@pytest.mark.parametrize(
    "name", ["tokenizer.json", "adapter/adapter_model.safetensors", "adapter/x", "vocab.json"]
)
def test_every_file_of_a_release_is_covered(copy, name):
    (copy / "release/main" / name).write_text("{}")
    with pytest.raises(InputError, match=f"'{name}' was (altered|added)"):
        verify(copy / "release/main")
    with pytest.raises(InputError, match=f"'{name}' was (altered|added)"):
        library.load(copy / "release/main")


def test_the_report_has_both_models_the_blocks_and_no_private_record(finished):
    page = (finished / "out/report/index.html").read_text()
    metrics = stages.read(finished, "out/evaluate/main/metrics.json")
    for key in ("nll", "bleu", "rouge_l"):
        assert f"{metrics[key]:#.3g}" in page
        assert f"{metrics[f'untuned_{key}']:#.3g}" in page
    for words in ("&lt;b&gt;oven", "The 16 blocks", "The 9 blocks", "Singular values", "MuonBC"):
        assert words in page
    written = stages.contents(finished / "release") | stages.contents(finished / "out/evaluate")
    assert "<b>" not in page
    for private in (MARKER_ID, MARKER_VALUE, str(finished)):
        assert not [each for each in (page.encode(), *written.values()) if private.encode() in each]


def test_a_changed_pretrained_model_is_not_released_with_the_old_adapters(copy):
    save_model(copy / "base", seed=1)
    with pytest.raises(InputError, match="has changed since this training"):
        stages.run(copy, "release")


def test_truncation_is_announced_before_training_and_reported(tmp_path, capsys):
    stages.run(stages.lay_out(tmp_path, CASE, extreme=True), "train", "evaluate")
    counts = stages.read(tmp_path, "out/evaluate/main/scores.json")["truncation"]
    # Only the outlier's are long: all 30 targets, and the 28 inputs of 11 or more 3-byte letters.
    assert [sum(side[key] for side in counts.values()) for key in ("inputs", "targets")] == [28, 30]
    printed = capsys.readouterr().err
    assert 0 <= printed.find("raise `model.max_target_tokens`") < printed.find("noise multiplier")


def no_tokenizer(base):
    for file in base.glob("tokenizer*"):
        file.unlink()


def torn_weights(base):
    (base / "model.safetensors").write_bytes(b"torn")


@pytest.mark.parametrize(
    ("model", "damage", "message"),
    [
        ({"pretrained": "./no/such/folder"}, None, "cannot be loaded"),
        ({}, torn_weights, "cannot be loaded"),
        ({}, no_tokenizer, "tokenizer"),
        ({}, lambda base: save_model(base, "bert"), "not a whole causal"),
        ({"max_input_tokens": 100}, None, "reads at most 128 tokens"),
        ({"lora": {"modules": "c_atn"}}, None, "did you mean 'c_attn'"),
        ({"lora": {"last_layers": 3}}, None, "has 2 layers"),
        ({"lora": None}, None, "lora is empty"),
        ({"pretrained": None}, None, "pretrained is empty"),
        ({"prompt": "no place"}, None, "should have {input} once"),
    ],
)
def test_a_bad_model_is_refused_before_any_charge(model, damage, message, tmp_path):
    save_model(tmp_path / "base")
    if damage:
        damage(tmp_path / "base")
    with pytest.raises(InputError, match=message):
        stages.run(stages.lay_out(tmp_path, CASE, params(**model)), "train")
    assert stages.count_charges(tmp_path) == 0


@pytest.mark.parametrize(
    ("row", "header", "message"),
    [
        (["a", "oven", " ", "low"], "author,facts,note,urgency", r"line \d+.*empty"),
        (["a", "x" * 100_001, "b", "low"], "author,facts,note,urgency", "100,000"),
        (["a", "b", "c", "low"], "author,facts,notes,urgency", "'note'"),
    ],
    ids=["empty", "over-long", "missing column"],
)
def test_a_bad_text_is_refused_before_any_charge(row, header, message, tmp_path):
    write_csv(tmp_path / "data/records.csv", [*note_rows(40), row], header)
    with pytest.raises(InputError, match=message):
        stages.prepare(tmp_path, CASE.params())
    assert not (tmp_path / ".dplib").exists()


def test_a_model_without_privacy_may_not_write_into_the_report(tmp_path):
    settings = CASE.params(privacy="none", evaluation={"examples": ["oven"]})
    with pytest.raises(InputError, match="may repeat a private record"):
        stages.lay_out(tmp_path, CASE, settings)


def test_a_run_on_single_records_is_never_passed_off_as_one_on_authors(tmp_path, dplib):
    by_record = CASE.params() | {"datasets": {"records": BY_RECORD}}
    stages.run(stages.lay_out(tmp_path, CASE, by_record), "train", "release")
    with pytest.raises(InputError, match=r"each record.*each author.*relate-units"):
        stages.run(stages.prepare(tmp_path, CASE.params()), "train")
    assert stages.count_charges(tmp_path) == 1
    dplib("relate-units", "records", "--contains", cwd=tmp_path)
    stages.run(tmp_path, "train", "release")
    assert verify(tmp_path / "release/main")[0].spent_before.per_record_runs == 1
    for text in ((tmp_path / "release/main/README.md").read_text(), dplib("budget", cwd=tmp_path)):
        assert "1 run protected only single records" in text
    stages.run(stages.prepare(tmp_path, by_record), "train")  # the model that is paid for
    another = CASE.params(seed=7) | {"datasets": {"records": BY_RECORD}}
    with pytest.raises(InputError, match="each record has no finite price"):
        stages.run(stages.prepare(tmp_path, another), "train")
    assert stages.count_charges(tmp_path) == 2


def test_private_records_cannot_be_the_test_file_of_public_data(tmp_path):
    write_csv(tmp_path / "data/open.csv", [["a", "b", "c"]], header="author,facts,note")
    settings = CASE.params(dataset="open")
    paths = {"path": "data/open.csv", "test_path": "data/records.csv"}
    settings["datasets"]["open"] = CASE.dataset | paths | {"budget": None, "public": True}
    with pytest.raises(InputError, match="both public and private"):
        stages.run(stages.lay_out(tmp_path, CASE, settings), "train")


def test_without_the_extra_text_is_refused_and_the_samples_do_without(tmp_path, monkeypatch, dplib):
    monkeypatch.setattr(hub, "_EXTRA", ("a_library_that_is_absent",))
    assert "dplib-pipeline[text]" in dplib("init", tmp_path / "new")
    assert [*load_params(tmp_path / "new/params.yaml").datasets] == ["homes", "digits"]
    with pytest.raises(InputError, match=r"dplib-pipeline\[text\]"):
        stages.run(stages.lay_out(tmp_path, CASE), "train")


def test_the_default_rate_is_lower_for_a_pretrained_model_in_full_and_is_never_planned():
    def training(**keys):
        least = {"dataset": "a", "workload": "generation", "privacy": "none"}
        experiment = GenerationExperiment.model_validate(least | keys)
        assert experiment.model_dump(exclude_unset=True).get("training") == keys.get("training")
        return experiment.training.learning_rate

    full = {"lora": "none"}
    assert training(model=full) == training(model=full, training={"steps": 1}) == 0.0005
    assert training() == training(model=full, training={"learning_rate": 0.003}) == 0.003


def test_the_sample_in_params_yaml_visibly_learns(tmp_path):
    settings = YAML(typ="safe").load(Path(__file__).parents[3] / "params.yaml")
    settings["datasets"] = {"notes": settings["datasets"]["notes"]}
    settings["experiments"] = {"main": settings["experiments"]["writer"]}
    (tmp_path / "data").mkdir()
    (tmp_path / "data/homes.csv.gz").touch()  # or else it is written, which takes seconds
    write_samples(tmp_path / "data")
    stages.run(stages.lay_out(tmp_path, CASE, settings), "train", "evaluate")
    metrics = stages.read(tmp_path, "out/evaluate/main/metrics.json")
    assert metrics["nll"] < 0.25 * metrics["untuned_nll"]
    assert metrics["rouge_l"] > 40 + metrics["untuned_rouge_l"]


def test_a_release_is_not_tuned_again_on_its_own_authors_under_a_new_epsilon(tmp_path):
    stages.run(stages.lay_out(tmp_path, CASE), "train", "release")
    shutil.copytree(tmp_path / "release/main", tmp_path / "base")
    again = CASE.params()
    again["experiments"]["main"]["model"] = {"pretrained": "base", "lora": "none"} | LIMITS
    with pytest.raises(InputError, match="missing from its epsilon"):
        stages.run(stages.prepare(tmp_path, again), "train")
