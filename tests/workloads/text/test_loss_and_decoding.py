"""The loss, its clipping and the decoding, against transformers used in the plainest way."""

import numpy as np
import polars as pl
import pytest
import torch
from transformers import AutoModelForCausalLM

from dplib.privacy.clipping import Clipper
from dplib.privacy.stream import SecretStream, UnitDraws
from dplib.workloads.common.text.models import byte_tokenizer
from dplib.workloads.common.text.workload import TextRecords
from dplib.workloads.generation.config import CausalModel
from dplib.workloads.generation.generator import encode_prompts, encode_targets
from tests.workloads.text.models import ARCHITECTURES, save_model, workload

INPUTS = ["oven; high", "a", "the longest input of them all", "pump; low", "\u00a35", "x y z"]
TARGETS = ["hot", "a much longer target", "no", "fine today", "cheap", "?"]
TABLE = pl.DataFrame({"unit": [*"abcdef"], "input_0": INPUTS, "target": TARGETS})


@pytest.fixture(scope="module", params=ARCHITECTURES)
def folder(request, tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), request.param)


def library_loss(network, prompt, target):
    labels = torch.tensor([[-100] * len(prompt) + target])
    return network(torch.tensor([prompt + target]), labels=labels).loss


def test_the_nll_is_that_of_the_library_on_each_record_alone(folder):
    generator, plain = (
        workload(pretrained=folder).build(),
        AutoModelForCausalLM.from_pretrained(folder),
    )
    pairs = generator.pairs(TABLE)
    assert generator.nll(pairs) == pytest.approx(
        [library_loss(plain, *p).item() for p in pairs], 1e-5
    )


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["full", "lora"])
def test_the_fast_path_gives_the_clipped_sum_of_a_loop(folder, lora):
    task = workload(pretrained=folder, lora=lora)
    generator = task.build()
    objective = task.objective(generator, TABLE)
    trainable = [weight for weight in generator.module.parameters() if weight.requires_grad]
    for weight in trainable:  # or LoRA's B, which starts at zero, would hide A
        weight.data += 0.05 * torch.randn_like(weight)

    expected = 0
    for pair in generator.pairs(TABLE):
        gradients = torch.autograd.grad(library_loss(generator.module, *pair), trainable)
        gradient = torch.cat([each.flatten() for each in gradients])
        expected += gradient * min(1, 0.5 / gradient.norm())

    example_batch, ragged = objective.records.example_batch(), objective.ragged
    clipper = Clipper(
        generator.module, objective.loss_fn, example_batch, clip_norm=0.5, ragged=ragged
    )
    assert clipper.path == "fast", clipper.reason
    sums = clipper(generator.batch(TABLE), None, 4).gradients
    actual = torch.cat([each.flatten() for each in sums.values()])
    assert (actual - expected).norm() < 1e-4 * expected.norm()


def test_the_head_sees_only_the_positions_of_labels(tmp_path):
    generator, seen = workload(pretrained=save_model(tmp_path)).build(), []
    head = generator.module.get_output_embeddings()
    head.register_forward_hook(lambda _, inputs, logits: seen.append(logits.shape[1]))
    generator.nll(generator.pairs(TABLE[2]))
    assert seen == [len("no") + 1]


def test_batched_greedy_decoding_is_that_of_a_plain_loop(folder):
    generator = workload(pretrained=folder, max_target_tokens=8).build()
    expected = []
    for prompt in encode_prompts(generator.tokenizer, INPUTS, generator.settings).ids:
        ids = []
        while len(ids) < 8 and generator.tokenizer.eos_token_id not in ids:
            ids.append(int(generator.module(torch.tensor([prompt + ids])).logits[0, -1].argmax()))
        expected.append(generator.tokenizer.decode(ids, skip_special_tokens=True).strip())
    assert generator.write([*INPUTS, INPUTS[0]], beams=1) == [*expected, expected[0]]


def test_a_beams_text_does_not_depend_on_its_company(tmp_path):
    generator = workload(pretrained=save_model(tmp_path), max_target_tokens=8).build()
    together = generator.write(INPUTS, beams=3)
    assert together == [generator.write([each], beams=3)[0] for each in INPUTS]
    assert len(set(together)) > 1
    assert together != generator.write(INPUTS, beams=1)


def test_long_texts_lose_their_end_and_are_counted():
    task = workload(pretrained=None, prompt="Q {input} A:", max_input_tokens=10)
    tokenizer = task.build().tokenizer
    prompts = encode_prompts(tokenizer, ["12345", "123456", "{input}"], task.model)
    assert tokenizer.batch_decode(prompts.ids) == ["Q 12345 A:", "Q 12345 A:", "Q {inpu A:"]
    targets = encode_targets(tokenizer, ["x" * 22, "x" * 23, "<|endoftext|>"], task.model)
    assert (prompts.truncated, targets.truncated) == (2, 1)
    assert [ids.count(tokenizer.eos_token_id) for ids in targets.ids] == [1, 0, 1]
    assert [len(ids) for ids in targets.ids] == [24, 24, 15]


def test_special_tokens_count_in_the_prompt_and_never_in_a_record():
    task = workload(pretrained=None, prompt="{input}<|endoftext|>")
    tokenizer = task.build().tokenizer
    plain, spelt = encode_prompts(tokenizer, ["hi", "<|endoftext|>"], task.model).ids
    assert plain == tokenizer("hi<|endoftext|>")["input_ids"]
    assert (len(plain), len(spelt), spelt.count(tokenizer.eos_token_id)) == (3, 14, 1)


def test_an_author_gives_distinct_records_evenly_whoever_else_is_drawn():
    table = pl.DataFrame({"unit": [*"aaaaaaabb"], "number": range(9)})
    records = TextRecords(table, 3, lambda rows: {"number": rows["number"].to_torch()}, {})
    counts = np.zeros(9)
    for step in range(700):
        stream = SecretStream(b"picks").child(step)
        batch, units = records.rows(np.arange(2), UnitDraws(stream, records.unit_ids))
        assert len(batch["number"].unique()) == len(units) == 5
        alone, _ = records.rows(np.array([1]), UnitDraws(stream, records.unit_ids[1:]))
        assert alone["number"].equal(batch["number"][units == 1])
        counts[batch["number"]] += 1
    assert counts == pytest.approx([300] * 7 + [700] * 2, abs=50)


@pytest.mark.parametrize("prompt", ["{input}\n", "<|endoftext|>Q: {input} A:"])
def test_a_fresh_model_reads_texts_as_the_tokenizer_of_its_release_does(prompt):
    every_byte = "".join(map(chr, [*range(0x800), *range(0x800, 0xD800, 0x800), 0xE000, 0xF000]))
    every_byte += "".join(map(chr, range(0x10000, 0x110000, 0x30000)))
    texts, tokenizer = [every_byte, "", " a  b ", "<|endoftext|>"], byte_tokenizer()
    for limit in (8, 8192):
        keys = {"prompt": prompt, "max_input_tokens": limit, "max_target_tokens": limit}
        fresh, by_library = (CausalModel(pretrained=name, **keys) for name in (None, "folder"))
        for encode in (encode_prompts, encode_targets):
            assert encode(tokenizer, texts, fresh) == encode(tokenizer, texts, by_library)


def test_init_std_scales_a_fresh_model_and_is_in_no_config_that_leaves_it_out():
    usual, wide = (workload(pretrained="none", fresh=keys) for keys in ({}, {"init_std": 0.2}))
    tables = [each.build().module.get_input_embeddings().weight for each in (usual, wide)]
    assert [table.std().item() for table in tables] == pytest.approx([0.02, 0.2], rel=0.05)
    assert "init_std" not in usual.config()["model"]["fresh"]  # paid models are found by it
    assert wide.config()["model"]["fresh"]["init_std"] == 0.2
