"""Each block's norms, clipping and signal, and Muon's spectra. Exact, private and never released.

Norms are counted in bins, so the size does not grow with the steps or the batch.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from dplib.optim.muon import MuonRule
from dplib.privacy.clipping import Blocks, ClippedSum
from dplib.privacy.clipping.norms import row_norms

# Sixteen bins to each doubling, so the middle of a bin is within 2.2% of any norm in it.
_EDGES = 2 ** (torch.arange(-40 * 16, 24 * 16 + 1, dtype=torch.float64) / 16)
_MOST_SPECTRA, _MOST_SINGULAR_VALUES = 6, 64


class BlockHistory:
    """Running totals for each block. Units that counted as zero are left out."""

    def __init__(self, blocks: Blocks) -> None:
        self.blocks, count = blocks, len(blocks.names)
        self.totals = {
            "counts": torch.zeros(count, len(_EDGES) + 1, dtype=torch.int64),
            "clipped": torch.zeros(count, dtype=torch.int64),
            "signal_to_noise": torch.zeros(count, dtype=torch.float64),
            "noised_steps": torch.tensor(0),
        }

    def record(self, clipped: ClippedSum, sum_noise_std: float) -> None:
        """Add one step, before its sum gets noise of deviation `sum_noise_std` in each entry."""
        finite = clipped.norms.isfinite().all(1)
        norms = self.blocks.norms(clipped.norms[finite].cpu())  # (units, blocks)
        bins = torch.bucketize(norms.T.contiguous(), _EDGES)
        self.totals["counts"].scatter_add_(1, bins, torch.ones_like(bins))
        if not sum_noise_std:
            return
        shrunk = self.blocks.norms((clipped.weights[finite].cpu() < 1).double()) > 0
        self.totals["clipped"] += shrunk.sum(0)

        sums = clipped.gradients.values()
        signal = self.blocks.norms(
            torch.stack([row_norms(x.flatten()[None]) for x in sums], 1).cpu()
        )
        sizes = torch.tensor([x.numel() for x in sums], dtype=torch.float64)
        noise = sum_noise_std * _mean_normal_norm(self.blocks.of_parameter.bincount(sizes))
        self.totals["signal_to_noise"] += signal[0] / noise
        self.totals["noised_steps"] += 1

    def restore(self, totals: dict[str, Tensor]) -> None:
        """Continue from an earlier `totals`."""
        for name, total in self.totals.items():
            total.copy_(totals[name])

    def arrays(self) -> dict[str, Tensor]:
        """What `dplib.evaluation.blocks` reads."""
        arrays = {"names": _encode(self.blocks.names), "edges": _EDGES} | self.totals
        return {f"blocks/{name}": array.clone() for name, array in arrays.items()}


def spectra(muon: MuonRule) -> dict[str, Tensor]:
    """Singular values before and after Q, at evenly spaced ranks, for a few of the matrices."""
    every = [*muon.weights]
    names = [every[index] for index in _spread(len(every), _MOST_SPECTRA)]
    arrays = {"spectra/names": _encode(names)}
    for index, name in enumerate(names):
        values = torch.stack(muon.spectrum(name))
        arrays[f"spectra/{index}"] = values[:, _spread(values.shape[1], _MOST_SINGULAR_VALUES)]
    return arrays


def _mean_normal_norm(size: Tensor) -> Tensor:
    """The mean of the chi distribution, a little under sqrt(size)."""
    return math.sqrt(2) * (((size + 1) / 2).lgamma() - (size / 2).lgamma()).exp()


def _spread(count: int, most: int) -> list[int]:
    return torch.linspace(0, count - 1, min(count, most)).round().long().tolist()


def _encode(names: Iterable[str]) -> Tensor:
    """A file of tensors keeps neither text nor the order of its keys."""
    return torch.tensor([*"\n".join(names).encode()], dtype=torch.uint8)
