"""Stage-wise freezing. It reads only weights that are already noised, so it costs no privacy."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dplib.params.training import Training

_STAGES = 4


class Freezing:
    """Between stages, half of the coordinates that still move stop for good."""

    def __init__(self, weights: Mapping[str, nn.Parameter], training: Training) -> None:
        self._weights, self._which = weights, training.freeze
        stages = range(1, _STAGES) if training.freeze else ()
        self._boundaries = {training.steps * stage // _STAGES for stage in stages} - {0}
        self.live: dict[str, Tensor] = {}  # for each weight, where it still moves; empty for all

    @torch.no_grad()
    def reach(self, step: int) -> None:
        """Freeze half, by absolute value, if this step begins a stage."""
        if step not in self._boundaries:
            return
        sizes = torch.cat([weight.abs().flatten() for weight in self._weights.values()])
        live = torch.ones_like(sizes, dtype=torch.bool)
        if self.live:
            live = torch.cat([self.live[name].flatten() for name in self._weights])
        [moving] = live.nonzero(as_tuple=True)
        order = sizes[moving].argsort(descending=self._which == "largest", stable=True)
        live[moving[order[: len(order) // 2]]] = False
        pieces = live.split([weight.numel() for weight in self._weights.values()])
        named = zip(self._weights.items(), pieces, strict=True)
        self.live = {name: piece.view(weight.shape) for (name, weight), piece in named}

    @contextmanager
    def holding(self, gradients: dict[str, Tensor]) -> Iterator[None]:
        """Wrap an optimiser's step, so that no noise, momentum or decay moves what is frozen."""
        before = {name: self._weights[name].detach().clone() for name in self.live}
        for name, live in self.live.items():
            gradients[name].mul_(live)
        yield
        with torch.no_grad():
            for name, live in self.live.items():
                self._weights[name].copy_(self._weights[name].where(live, before[name]))
