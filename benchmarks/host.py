"""The host's time for a micro-batch of GPT-2 whose arithmetic is next to nothing.

    python -m benchmarks.host

No GPU can shorten this time, so it is the least that a micro-batch can take there.
"""

import statistics
from typing import Any

import torch
import typer
from torch import nn

from benchmarks.timing import seconds
from dplib.privacy.clipping import Clipper
from dplib.workloads.common.text.config import FreshModel, Lora
from dplib.workloads.common.text.models import add_adapters, fresh_causal_model
from dplib.workloads.generation.generator import MADE_UP, RAGGED, collate, target_nll

_ROWS, _PASSES = 2, 4


def main(rounds: int = 25) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print("| GPT-2 of 6 layers | Plain ms | Private ms | Ratio | Its quartiles | Once a sum, ms |")
    print("|---|---|---|---|---|---|")
    for name, lora in (("in full", False), ("with LoRA", True)):
        timings = _timings(_narrow_gpt2(lora), rounds)
        plain, private, once = (1e3 * statistics.median(x) for x in zip(*timings, strict=True))
        low, ratio, high = statistics.quantiles(each[1] / each[0] for each in timings)
        print(
            f"| {name} | {plain:.2f} | {private:.2f} | {ratio:.2f} | {low:.2f} to {high:.2f} "
            f"| {once:.2f} |"
        )


def _narrow_gpt2(lora: bool) -> Any:
    network, _ = fresh_causal_model(FreshModel(width=16, depth=6, heads=1), positions=16)
    if lora:
        network = add_adapters(network, Lora(), "CAUSAL_LM")
        for name, weight in network.named_parameters():
            if "lora_B" in name:
                nn.init.normal_(weight, std=0.02)  # as after the first step
    return network


def _timings(network: Any, rounds: int) -> list[tuple[float, float, float]]:
    """For each round, the CPU seconds of a plain pass, a private one, and the rest of a sum."""
    clipper = Clipper(network, target_nll, collate(MADE_UP), clip_norm=1.0, ragged=RAGGED)
    one, many = (collate([MADE_UP[0]] * _ROWS * passes) for passes in (1, 1 + _PASSES))

    def plain(passes: int) -> None:
        for _ in range(passes):
            target_nll(network, one).mean().backward()

    timings = []
    for _ in range(rounds):
        clipper(one)  # so that neither side is timed with the other's code in the cache
        short = seconds(lambda: clipper(one), "cpu", cpu_time=True)
        long = seconds(lambda: clipper(many, None, _ROWS), "cpu", cpu_time=True)
        plain(1)
        plains = seconds(lambda: plain(_PASSES), "cpu", cpu_time=True)
        private = (long - short) / _PASSES
        timings.append((plains / _PASSES, private, short - private))
    return timings


if __name__ == "__main__":
    typer.run(main)
