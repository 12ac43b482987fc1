"""Which weights are hidden matrices, and what clipping them apart guarantees."""

import math

import pytest
import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from dplib.privacy.clipping import Blocks, clipped_sum, hidden_matrices
from tests.privacy.clipping import models
from tests.privacy.clipping.models import Net, bare, build, linear
from tests.privacy.clipping.reference import length, without

GPT2_LAYER = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]


def test_gpt2_has_49_blocks():
    with torch.device("meta"):
        model = GPT2LMHeadModel(GPT2Config())
    hidden = [f"transformer.h.{n}.{name}.weight" for n in range(12) for name in GPT2_LAYER]
    assert Blocks.of(model).names == [*hidden, "other"]


@pytest.mark.parametrize(
    ("model", "count"),
    [
        (lambda: models.gpt2(tie_word_embeddings=False), 8),
        (lambda: models.gpt2().transformer, 8),
        (lambda: nn.Sequential(models.gpt2().transformer), 8),
        (lambda: nn.Sequential(models.gpt2().transformer, linear()), 8),
        (lambda: nn.Sequential(models.gpt2(tie_word_embeddings=False), linear()), 8),
        (models.lora, 4),
        (models.llama, 7),
        (models.bert, 7),
    ],
    ids=["untied", "backbone", "wrapped", "own head", "two heads", "LoRA", "Llama", "BERT"],
)
def test_language_models_keep_their_tables_and_heads_out(model, count):
    assert len(hidden_matrices(model())) == count


def adapted():
    from peft import LoraConfig, get_peft_model

    return get_peft_model(nn.Sequential(linear()), LoraConfig(r=1, target_modules=["0"]))


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (models.cnn, ["0.weight", "3.weight", "other"]),
        (models.tied, ["other"]),
        (lambda: nn.Sequential(models.tied(), linear()), ["other"]),
        (lambda: nn.Sequential(linear(), linear().requires_grad_(False)), ["0.weight", "other"]),
        (lambda: Net(None, p=bare(9, 8), n=nn.LayerNorm([5, 8]), a=linear()), ["other"]),
        (lambda: Net(None, a=linear(), b=linear(8, 1), c=linear(8, 1)), ["a.weight", "other"]),
        (lambda: nn.GRU(4, 4), ["weight_ih_l0", "weight_hh_l0", "other"]),
        (adapted, [f"base_model.model.0.lora_{each}.default.weight" for each in "AB"]),
    ],
)
def test_the_blocks_of_small_models(model, names):
    assert Blocks.of(model()).names == names


@pytest.mark.parametrize(("name", "count"), [("GPT-2 with padding", 9), ("LoRA", 4), ("LSTM", 3)])
def test_a_unit_moves_each_block_by_its_share_and_all_by_the_clip_norm(name, count):
    _, model, batch, loss = build(name)
    whole, rest = (
        clipped_sum(model, loss, each, 1e-5, style="per_matrix")
        for each in (batch, without(batch, 1))
    )
    moved = {name: whole[name] - rest[name] for name in whole}
    assert length(moved) == pytest.approx(1e-5, rel=1e-9)
    blocks = [float(moved.pop(name).norm()) for name in hidden_matrices(model)]
    blocks += [length(moved)] if moved else []
    assert blocks == pytest.approx([1e-5 / math.sqrt(count)] * count, rel=1e-9)
