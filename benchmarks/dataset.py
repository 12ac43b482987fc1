"""The peak memory of `dplib.fit` on data sets of images that differ only in their length.

python -m benchmarks.dataset [--items 100000] [--repeats 3]

Each training has a process of its own, and the same batch size and number of steps.
"""

import resource
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn
from torch.utils.data import Dataset

import dplib

_SHAPE = (3, 32, 32)


class Images(Dataset[tuple[Tensor, int]]):
    """Makes each image when it is asked for, as a data set that reads files does."""

    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return torch.randn(_SHAPE, generator=torch.Generator().manual_seed(index)), index % 10


def main(items: int = 100_000, repeats: int = 3) -> None:
    print("| Images | As one tensor | Peak memory |\n|---|---|---|")
    for length in (items // 10, items, items * 10):
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            peaks = sorted(pool.map(peak_megabytes, [length] * repeats))
        whole = length * torch.empty(_SHAPE).nbytes / 1e6
        print(f"| {length:,} | {whole:,.0f} MB | {peaks[0]:.0f} to {peaks[-1]:.0f} MB |")


def peak_megabytes(length: int) -> float:
    model = nn.Sequential(nn.Conv2d(3, 8, 4, stride=4), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10))
    dplib.fit(
        model,
        _loss,
        Images(length),
        population=length,
        epsilon=3,
        delta=1e-7,
        batch_size=256,
        steps=20,
        device="cpu",
        progress=False,
    )
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def _loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


if __name__ == "__main__":
    typer.run(main)
