"""A release of a transformers or peft model opens with those libraries' own `from_pretrained`."""

import shutil
import warnings

import huggingface_hub
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import dplib
from dplib.release import lineage
from dplib.release.folder import WEIGHTS, verify, write_release
from dplib.training.weights import weights_bytes
from tests.training.tiny_transformers import (
    auto_class,
    labelled,
    texts,
    tiny,
    with_lora,
    with_prompt,
)

SETTINGS = {"population": 20, "noise_multiplier": 2, "delta": 1e-4, "steps": 1, "batch_size": 10}
CLASSIFIER = "SequenceClassification"


@pytest.fixture(autouse=True)
def _no_values_of_other_tests(monkeypatch):
    """The tests share a base, which `dplib.load` would have the next one pay for."""
    monkeypatch.setattr(lineage, "_BY_VALUE", {})


def fit(model, kind):
    data = labelled(kind, rows=20)
    settings = SETTINGS | {"learning_rate": 0.05, "progress": False}
    return dplib.fit(model, dplib.per_sample_loss, data, **settings)


def classifier(seed=0):
    return tiny("bert", CLASSIFIER, seed, num_labels=3)


def assert_same_outputs(model, other):
    batch = labelled("tokens") if model.config.is_encoder_decoder else texts()
    assert_close(other.eval()(**batch).logits, model.eval()(**batch).logits, rtol=0, atol=0)


def assert_nothing_of_the_machine(folder, tmp_path):
    verify(folder)
    assert not any(tmp_path.name.encode() in file.read_bytes() for file in folder.iterdir())


@pytest.mark.parametrize(
    ("family", "head", "kind"),
    [
        ("bert", "MaskedLM", "masked"),
        ("gpt2", "CausalLM", "tokens"),
        ("t5", "Seq2SeqLM", "tokens"),
        ("mixtral", "CausalLM", "tokens"),  # whose files name the weights otherwise, as a rule
    ],
)
def test_a_transformers_model_opens_with_the_same_outputs_and_ties(family, head, kind, tmp_path):
    tiny(family, head).save_pretrained(tmp_path / "base")
    model, folder = auto_class(head).from_pretrained(tmp_path / "base"), tmp_path / "release"
    fit(model, kind).save(folder)
    opened, report = auto_class(head).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_same_outputs(model, opened)
    assert len([*opened.parameters()]) == len([*model.parameters()])
    assert_same_outputs(model, dplib.load(folder, tiny(family, head, seed=1)).model)
    assert_nothing_of_the_machine(folder, tmp_path)


def test_the_dtype_the_labels_and_the_settings_of_generation_come_back(tmp_path):
    model = tiny("llama", "CausalLM", id2label={0: "/r/a/b", 1: "/usr/shop"}).bfloat16()
    model.generation_config.max_new_tokens = 3
    model.config.vision_tower = str(tmp_path / "tower")
    fit(model, "tokens").save(tmp_path / "release")
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "release")
    assert (opened.dtype, opened.generation_config.max_new_tokens) == (torch.bfloat16, 3)
    assert opened.config.id2label == {0: "/r/a/b", 1: "/usr/shop"}
    assert_nothing_of_the_machine(tmp_path / "release", tmp_path)


def added(base):
    base.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False), "mine")
    return base


ADAPTED = {
    "lora": lambda base: with_lora(base, "SEQ_CLS", modules_to_save=["pooler"]),
    "dora": lambda base: with_lora(base, None, use_dora=True, target_modules=["query"]),
    "ia3": lambda base: peft.get_peft_model(base, peft.IA3Config(task_type="SEQ_CLS")),
    "add_adapter": added,
    "compiled": lambda base: torch.compile(with_lora(base, "SEQ_CLS"), backend="eager"),
}


@pytest.mark.parametrize("method", ADAPTED)
def test_an_adapted_model_opens_whole_or_on_its_base(method, tmp_path):
    classifier().save_pretrained(tmp_path / "base")
    auto, folder = auto_class(CLASSIFIER), tmp_path / "release"
    model = ADAPTED[method](auto.from_pretrained(tmp_path / "base"))
    fit(model, "class").save(folder)
    assert_nothing_of_the_machine(folder, tmp_path)
    model = getattr(model, "_orig_mod", model)
    assert_same_outputs(model, peft.PeftModel.from_pretrained(classifier(), folder))
    shutil.rmtree(tmp_path / "base")
    assert_same_outputs(model, auto.from_pretrained(folder))
    loaded, _ = dplib.load(folder, ADAPTED[method](classifier(seed=1)))
    assert weights_bytes(loaded) == weights_bytes(model)
    with pytest.raises(dplib.InputError, match="not the one that was trained"):
        dplib.load(folder, classifier())


def test_a_learnt_prompt_opens_on_its_base(tmp_path):
    model, folder = with_prompt(tiny("gpt2", "CausalLM")), tmp_path / "release"
    fit(model, "tokens").save(folder)
    assert_same_outputs(model, peft.PeftModel.from_pretrained(tiny("gpt2", "CausalLM"), folder))
    assert_same_outputs(model, dplib.load(folder, with_prompt(tiny("gpt2", "CausalLM", 1))).model)


def test_a_base_from_the_hub_is_named_so_that_autopeft_finds_it(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    cached, commit = tmp_path / "hub/models--maker--tiny", "0" * 40
    tiny("llama", "CausalLM").save_pretrained(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    base = transformers.AutoModelForCausalLM.from_pretrained("maker/tiny")
    model, folder = with_lora(base, "CAUSAL_LM"), tmp_path / "release"
    fit(model, "tokens").save(folder)
    assert_same_outputs(model, peft.AutoPeftModelForCausalLM.from_pretrained(folder))
    assert "tuned from `maker/tiny`" in (folder / "README.md").read_text()


@pytest.mark.parametrize("change", ["unfrozen", "pissa"])
def test_an_adapter_whose_base_has_changed_opens_whole_and_says_so(change, tmp_path):
    start = "pissa" if change == "pissa" else False
    config = peft.LoraConfig(r=2, task_type="SEQ_CLS", init_lora_weights=start)
    model = peft.get_peft_model(classifier(), config).eval()
    model.bert.embeddings.LayerNorm.requires_grad_(change == "unfrozen")
    release = fit(model, "class")
    with pytest.warns(UserWarning, match="the adapter alone is not the trained model"):
        release.save(tmp_path / "release")
    assert_same_outputs(model, auto_class(CLASSIFIER).from_pretrained(tmp_path / "release"))


class Squashed(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


def edited(edit):
    model = classifier()
    if edit == "another head":
        model.classifier = nn.Sequential(nn.Linear(8, 3))
    else:
        model.classifier = Squashed(8, 3)
    return model


@pytest.mark.parametrize("edit", ["another head", "another layer of the same shape"])
def test_a_model_that_its_config_does_not_describe_never_opens_as_another(edit, tmp_path):
    release, folder = fit(edited(edit), "class"), tmp_path / "release"
    with pytest.warns(UserWarning, match="from_pretrained will not open"):
        release.save(folder)
    with pytest.raises(ValueError, match="Unrecognized model"):
        auto_class(CLASSIFIER).from_pretrained(folder)
    assert_same_outputs(release.model, dplib.load(folder, edited(edit)).model)


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    """A release of a classifier with LoRA, and its folder."""
    release = fit(with_lora(classifier(), "SEQ_CLS"), "class")
    folder = tmp_path_factory.mktemp("adapted") / "release"
    with warnings.catch_warnings(action="error"):
        release.save(folder)
    return release, folder


def test_every_file_is_covered(adapted, tmp_path):
    for file in adapted[1].iterdir():
        if file.name != "statement.json":
            copy = shutil.copytree(adapted[1], tmp_path / file.name)
            (copy / file.name).write_bytes(file.read_bytes() + b" ")
            with pytest.raises(dplib.InputError, match=f"'{file.name}' was altered"):
                verify(copy)


def test_an_adapted_model_as_an_earlier_dplib_stored_it_opens(adapted, tmp_path):
    model, statement = adapted[0]
    old = tmp_path / "old"
    write_release(old, {WEIGHTS: weights_bytes(model)}, {"workload": "python"}, statement)
    assert_same_outputs(model, dplib.load(old, with_lora(classifier(1), "SEQ_CLS")).model)


@pytest.mark.parametrize("library", ["transformers", "peft"])
def test_a_model_from_from_pretrained_remembers_its_cost(library, adapted, tmp_path, monkeypatch):
    first, moved = adapted[0].statement, shutil.copytree(adapted[1], tmp_path / "moved")
    if library == "peft":
        model = peft.PeftModel.from_pretrained(classifier(), moved, is_trainable=True)
    else:
        model = auto_class(CLASSIFIER).from_pretrained(moved)
        model.set_adapter("default")  # which makes it trainable
    shutil.rmtree(moved)
    with pytest.warns(UserWarning, match="trained before"):
        second = fit(model, "class")
    assert second.statement.epsilon == pytest.approx(2 * first.epsilon)

    second.save(tmp_path / "second")
    monkeypatch.setattr(lineage, "_BY_VALUE", {})  # as in another process
    opened = auto_class(CLASSIFIER).from_pretrained(tmp_path / "second")
    assert_same_outputs(model, opened)
    assert [each.id for each in lineage.lineage_of(opened)] == [first.id, second.statement.id]


@pytest.mark.parametrize("damage", [3, [{"epsilon": 1}]])
def test_a_damaged_record_of_trainings_is_refused(damage):
    with pytest.raises(dplib.InputError, match="dplib_trainings"):
        fit(tiny("bert", CLASSIFIER, num_labels=3, dplib_trainings=damage), "class")


def looped(model):
    settings = SETTINGS | {"steps": 2}
    loop = dplib.PrivateLoop(model, dplib.per_sample_loss, labelled("class", rows=20), **settings)
    for batch in loop:
        loop.backward(batch)
        torch.optim.SGD(model.parameters(), lr=0.5).step()
    return loop


def test_an_adapter_is_never_released_to_be_applied_twice(tmp_path):
    loop = looped(model := with_lora(classifier(), "SEQ_CLS"))
    model.merge_adapter()
    with pytest.raises(dplib.InputError, match="unmerge_adapter"):
        loop.release()
    merged = model.merge_and_unload()
    loop.release().save(tmp_path)
    assert not (tmp_path / "adapter_config.json").exists()
    assert_same_outputs(merged, auto_class(CLASSIFIER).from_pretrained(tmp_path))
    assert_same_outputs(merged, dplib.load(tmp_path, classifier(seed=1)).model)


@pytest.mark.filterwarnings("ignore:these weights were trained before")
@pytest.mark.parametrize("when", ["earlier", "with the adapter"])
def test_a_base_that_was_trained_and_then_frozen_still_counts_as_changed(when, tmp_path):
    base = classifier()
    model = with_lora(fit(base, "class").model if when == "earlier" else base, "SEQ_CLS")
    base.bert.embeddings.requires_grad_(when != "earlier")
    release = fit(model, "class")
    model.requires_grad_(False)
    with pytest.warns(UserWarning, match="base model has changed"):
        release.save(tmp_path)
    assert "PeftModel" not in (tmp_path / "README.md").read_text()


def test_an_adapter_that_was_merged_before_the_training_is_not_exported(tmp_path):
    (model := with_lora(classifier(), "SEQ_CLS")).merge_adapter()
    release = fit(model, "class")
    with pytest.warns(UserWarning, match="adapter is merged"):
        release.save(tmp_path)
    assert not (tmp_path / "adapter_config.json").exists()
    (again := with_lora(classifier(seed=1), "SEQ_CLS")).merge_adapter()
    assert_same_outputs(model, dplib.load(tmp_path, again).model)
