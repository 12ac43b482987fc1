"""A private pass of distilgpt2 over real E2E records, against an ordinary non-private one.

    python -m benchmarks.generation path/to/trainset.csv [--device cuda]

A pass takes one lot from its token ids to its summed gradient, for every weight. The contenders
take turns, lot by lot, so that all meet the same load from the rest of the machine.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import typer
from transformers import AutoModelForCausalLM

from benchmarks.timing import seconds
from dplib.data.text.config import TextDataset
from dplib.data.text.reader import READER
from dplib.files import keep_freed_memory
from dplib.privacy.clipping import Clipper
from dplib.workloads.common.text.tokens import padded
from dplib.workloads.generation.config import GenerationExperiment
from dplib.workloads.generation.generator import MADE_UP, RAGGED, Pair, collate, target_nll
from dplib.workloads.generation.workload import GenerationWorkload

Pass = Callable[[Sequence[Pair]], object]
_IGNORED = -100  # the label that transformers leaves out of its loss


def main(
    path: str, device: str = "cpu", lot: int = 64, lots: int = 3, microbatch_size: int = 8
) -> None:
    """Time `lots` passes of `lot` records each. PATH is E2E's trainset.csv."""
    keep_freed_memory()

    dataset = TextDataset(kind="text", path=path, input=("mr",), target="ref", public=True)
    experiment = GenerationExperiment.model_validate(
        {"dataset": "e2e", "workload": "generation", "privacy": "none", "model": {"lora": None}}
    )
    generator = GenerationWorkload.from_experiment(dataset, experiment).build()
    stock = AutoModelForCausalLM.from_pretrained(str(experiment.model.pretrained))
    size = microbatch_size
    passes = {
        "ordinary": ordinary_pass(stock.to(device), size),
        "private": private_pass(generator.module.to(device), size),
    }

    table, _ = READER.read(dataset)
    order = np.random.default_rng(0).permutation(len(table))
    for run in passes.values():  # a first pass pays for its memory
        run(generator.pairs(table[order[-size:]]))
    print("| Lot | Ordinary, s | Private, s | Ratio |\n|---|---|---|---|")
    for number in range(lots):
        pairs = generator.pairs(table[order[number * lot :][:lot]])
        ordinary, private = (
            seconds(partial(run, pairs), device, cpu_time=True) for run in passes.values()
        )
        print(f"| {number + 1} | {ordinary:.2f} | {private:.2f} | {private / ordinary:.2f} |")


def ordinary_pass(network: Any, size: int) -> Pass:
    """transformers' own loss, on micro-batches as they come, each padded to its longest record."""

    def run(lot: Sequence[Pair]) -> None:
        network.zero_grad()
        for first in range(0, len(lot), size):
            records = lot[first : first + size]
            tokens, lengths = padded([prompt + target for prompt, target in records])
            places = torch.arange(tokens.shape[1])
            real = places < lengths[:, None]
            is_target = real & (places >= torch.tensor([[len(prompt)] for prompt, _ in records]))
            batch = {
                "input_ids": tokens,
                "attention_mask": real,
                "labels": tokens.where(is_target, _IGNORED),
            }
            on_device = {key: values.to(network.device) for key, values in batch.items()}
            network(**on_device, use_cache=False).loss.backward()

    return run


def private_pass(network: Any, size: int) -> Pass:
    """The pipeline's clipped sum."""
    made_up = collate(MADE_UP)
    clipper = Clipper(network, target_nll, made_up, clip_norm=0.5, ragged=RAGGED)
    return lambda lot: clipper(collate(lot), None, size)


if __name__ == "__main__":
    typer.run(main)
