"""Exact losses, gradient norms and spectra of a training. They are private, and never released."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dplib.optim.muon import MuonOptimizer
from dplib.privacy.clipping import Blocks, ClippedSum
from dplib.privacy.clipping.bound.gradients import tensor_norms


@dataclass
class History:
    """One entry for each unit of each step, without the unit's id.

    The columns are `step`, `loss`, and `norm/PART` for each part of the model, before clipping;
    and `kept`, the norm of the whole gradient after clipping over that before.
    """

    part_of: Callable[[str], str]
    pieces: dict[str, list[Tensor]] = field(default_factory=dict)

    def record(self, step: int, clipped: ClippedSum) -> None:
        """Add the units of one step."""
        norms = clipped.norms.double()  # (units, parameters)
        parts = [self.part_of(name) for name in clipped.gradients]
        columns = {"step": torch.full((len(norms),), step), "loss": clipped.losses.double()}
        before, after = norms.norm(dim=1), (norms * clipped.weights).norm(dim=1)
        columns["kept"] = torch.where(before == 0, 1, after / before)
        for part in dict.fromkeys(parts):
            members = torch.tensor([each == part for each in parts])
            columns[f"norm/{part}"] = norms[:, members].norm(dim=1)
        for name, column in columns.items():
            self.pieces.setdefault(name, []).append(column)

    def columns(self) -> dict[str, Tensor]:
        """Each column, over all steps so far."""
        return {name: torch.cat(pieces) for name, pieces in self.pieces.items()}


# Sixteen bins to each doubling, so the middle of a bin is within 2.2% of any norm in it.
_EDGES = 2 ** (torch.arange(-40 * 16, 24 * 16 + 1, dtype=torch.float64) / 16)
_MOST_SPECTRA, _MOST_SINGULAR_VALUES = 6, 64


class BlockHistory:
    """Each block's norms, clipping and signal. Units that counted as zero are left out.

    Norms are counted in bins, so the size does not grow with the steps or the batch.
    """

    def __init__(self, blocks: Blocks, steps: int, muon: MuonOptimizer | None) -> None:
        # Only the second half counts, since zero-initialised layers hide the others at first.
        self._first_step, self._muon = steps // 2, muon
        self.blocks, count = blocks, len(blocks.names)
        self.totals = {
            "counts": torch.zeros(count, len(_EDGES) + 1, dtype=torch.int64),
            "clipped": torch.zeros(count, dtype=torch.int64),
            "signal_to_noise": torch.zeros(count, dtype=torch.float64),
            "noised_steps": torch.tensor(0),
        }

    def record(self, step: int, clipped: ClippedSum, sum_noise_std: float) -> None:
        """Add one step, before its sum gets noise of deviation `sum_noise_std` in each entry."""
        if step < self._first_step:
            return
        finite = clipped.norms.isfinite().all(1)
        norms = self.blocks.norms(clipped.norms[finite])  # (units, blocks)
        bins = torch.bucketize(norms.T.contiguous(), _EDGES)
        self.totals["counts"].scatter_add_(1, bins, torch.ones_like(bins))
        if not sum_noise_std:
            return
        shrunk = self.blocks.norms((clipped.weights[finite] < 1).double()) > 0
        self.totals["clipped"] += shrunk.sum(0)

        sums = clipped.gradients.values()
        signal = self.blocks.norms(tensor_norms(clipped.gradients)[None])
        sizes = torch.tensor([x.numel() for x in sums], dtype=torch.float64)
        noise = sum_noise_std * _mean_normal_norm(self.blocks.of_parameter.bincount(sizes))
        self.totals["signal_to_noise"] += signal[0] / noise
        self.totals["noised_steps"] += 1

    def arrays(self) -> dict[str, Tensor]:
        """Return the arrays that `dplib.evaluation.diagnostics` reads."""
        arrays = {"names": _encode(self.blocks.names), "edges": _EDGES} | self.totals
        arrays = {f"blocks/{name}": array.clone() for name, array in arrays.items()}
        return arrays | (_spectra(self._muon) if self._muon else {})


def _spectra(muon: MuonOptimizer) -> dict[str, Tensor]:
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
    """Pack names, since a file of tensors keeps neither text nor the order of keys."""
    return torch.tensor([*"\n".join(names).encode()], dtype=torch.uint8)
