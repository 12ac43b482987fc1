"""The cache and the narrowed last layer, against a plain pass over one record at a time."""

import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import torch
import torch.nn.functional as F

from dplib.cache import Cache
from dplib.errors import InputError
from dplib.privacy.clipping import Clipper
from dplib.privacy.stream import SecretStream, UnitDraws
from dplib.workloads.classification.text import trainable_layers
from dplib.workloads.common.text import states
from dplib.workloads.common.text.template import texts_of
from tests.workloads.text.models import classifying

SIX = ["distilbert", "bert", "roberta", "gpt2", "llama", "qwen3"]
# With two units to a micro-batch, the first has no padding and the others do.
TABLE = pl.DataFrame(
    {
        "unit": [*"aabbccddeeff"],
        "input_0": ["ab", "cd", "ef", "gh", *("pump is low"[:n] for n in range(4, 12))],
        "input_1": ["x", "y", "z", "w", *("on a monday"[:n] for n in (9, 3, 5, 4, 8, 11, 6, 7))],
        "label": [0, 1, 2] * 4,
    }
)
MASKED = {"prompt": "{first}?{mask}, {second}"}


def trained_a_little(workload):
    model = workload.build()
    workload.pretrain(model, None)
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in model.tuned.parameters():
            if weight.requires_grad:
                weight += 0.2 * torch.randn_like(weight)
    return model


def drawn(objective, units=6):
    chosen = np.arange(units)
    draws = UnitDraws(SecretStream(b"test"), objective.records.unit_ids[chosen])
    return objective.records.rows(chosen, draws)


def plain_logits(model, record):
    """transformers' own pass, with no padding and none of our pooling."""
    [row], head = model.module.template.rows([record]), model.module.head
    types = {"token_type_ids": torch.tensor([row.types])} if any(row.types) else {}
    types = types if model.network.config.model_type == "bert" else {}
    [states] = model.network(input_ids=torch.tensor([row.tokens]), **types).last_hidden_state
    pooled = states.mean(0) if model.module.template.pooling == "mean" else states[row.position]
    return head.weight @ ((pooled - head.centre) * head.scale) + 0.1 * head.bias


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        *((name, {}) for name in SIX),
        *((name, {"tune_all": True}) for name in ("bert", "gpt2")),
        ("distilbert", MASKED | {"lora": {"modules": "v_lin"}}),
        ("roberta", MASKED | {"lora": {"last_layers": 2, "freeze_a": False}}),
        ("roberta", MASKED | {"lora": None}),
        ("bert", {"pooling": "mean"}),
        ("llama", {"lora": {"last_layers": None}}),
        ("qwen3", {"lora": None, "pooling": "mean"}),
    ],
    ids=str,
)
def test_the_clipped_sum_is_a_plain_loops_and_takes_the_fast_path(
    saved, architecture, keys, caplog
):
    workload = classifying(pretrained=saved(architecture), **keys)
    model = trained_a_little(workload)
    objective = workload.objective(model, TABLE)
    example_batch = objective.records.example_batch()
    clipper = Clipper(
        objective.model, objective.loss_fn, example_batch, clip_norm=0.1, ragged=objective.ragged
    )
    ours = clipper(*drawn(objective), microbatch_size=4).gradients
    assert clipper.path == "fast"
    assert "one unit at a time" not in caplog.text
    assert not any(each.any() for each in clipper(*drawn(objective, 0)).gradients.values())

    weights = [weight for weight in model.module.parameters() if weight.requires_grad]
    expected = 0
    for own in TABLE.partition_by("unit"):
        logits = torch.stack([plain_logits(model, record) for record in texts_of(own)])
        loss = F.cross_entropy(logits, torch.tensor(own["label"].to_list()))
        gradient = torch.cat([each.flatten() for each in torch.autograd.grad(loss, weights)])
        expected += gradient * min(1, 0.1 / gradient.norm())
    gap = torch.cat([each.flatten() for each in ours.values()]) - expected
    assert gap.norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("architecture", SIX)
def test_a_step_holds_one_layer_and_needs_only_keys_and_values_everywhere(saved, architecture):
    model = classifying(pretrained=saved(architecture)).build()
    tuned, widths = model.tuned, {}
    layers = trainable_layers.layer_stack(model.module.backbone.network)[1]
    frozen_below = {*layers[:-1].parameters(), model.network.get_input_embeddings().weight}
    assert frozen_below.isdisjoint(tuned.parameters())
    assert {*tuned.parameters()} < {*model.module.parameters()}

    names = {module: name for name, module in tuned.named_modules() if name.endswith("base_layer")}
    for module in names:
        module.register_forward_hook(lambda own, _, output: widths.update({own: output.shape[1]}))
    tuned(model.batch(TABLE))
    wide = {names[module].split(".")[-2] for module, width in widths.items() if width > 1}
    assert wide in ({"k_lin", "v_lin"}, {"key", "value"}, {"k_proj", "v_proj"}, {"c_attn"})
    assert tuned.upper.one_query


def test_a_shortcut_that_disagrees_is_not_taken(saved, monkeypatch):
    monkeypatch.setattr(
        trainable_layers, "frozen_states", lambda *given: states.frozen_states(*given) + 0.1
    )
    model = trained_a_little(classifying(pretrained=saved("bert")))
    expected = torch.stack([plain_logits(model, record) for record in texts_of(TABLE)])
    assert model.tuned.upper.skipped == 0
    assert torch.allclose(model.tuned(model.batch(TABLE)), expected, atol=1e-4)


def test_a_shared_cache_serves_like_models_and_never_another(saved, tmp_path, monkeypatch):
    computed = []
    compute = states.FrozenStates._compute

    def counting(self, rows, device):
        computed.extend(rows)
        return compute(self, rows, device)

    def newly_computed(seed=0, **keys):
        computed.clear()
        workload = classifying(pretrained=saved("bert", seed), **keys).with_cache(tmp_path)
        model, records = workload.build(), texts_of(TABLE)
        torch.nn.init.normal_(model.module.head.weight)
        expected = torch.stack([plain_logits(model, record) for record in records])
        assert torch.allclose(model.module.head(model.pooled(records)), expected, atol=1e-4)
        return len(computed)

    monkeypatch.setattr(states.FrozenStates, "_compute", counting)
    others = [{}, {"seed": 1}, {"lora": {"last_layers": 2}}, MASKED]
    others += [{"lora": None, "pooling": each} for each in ("first", "last", "mean")]
    assert [newly_computed(**keys) for keys in others] == [len(TABLE)] * len(others)
    alike = [{}, {"lora": {"rank": 2, "modules": "value"}}, {"pooling": "last"}, {"lora": None}]
    assert [newly_computed(**keys) for keys in alike] == [0] * len(alike)
    monkeypatch.delattr(states, "frozen_states")  # the adapters' cache has all but the last layer
    assert newly_computed(lora=None, **MASKED) == len(TABLE)


def test_two_processes_fill_one_cache(tmp_path):
    code = (
        "import pathlib, sys; from dplib.cache import Cache\n"
        "cache = Cache(pathlib.Path(sys.argv[1]), 'both')\n"
        "for n in range(40): cache.write({b'%d' % n: b'%d' % n * 9999}); cache.read([b'0'])"
    )
    writers = [subprocess.Popen([sys.executable, "-c", code, tmp_path]) for _ in range(2)]
    assert [each.wait() for each in writers] == [0, 0]
    keys = [b"%d" % n for n in range(1200)]
    assert Cache(tmp_path, "both").read(keys) == {key: key * 9999 for key in keys[:40]}


def test_a_damaged_cache_is_named_with_its_remedy(tmp_path):
    (tmp_path / "torn.db").write_text("torn" * 100)
    with pytest.raises(InputError, match=r"torn\.db cannot be used.*delete it"):
        Cache(tmp_path, "torn").read([b"key"])
