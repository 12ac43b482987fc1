"""A series model with what it needs to answer in the data's own terms."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from dplib.data.series.config import SeriesFormat
from dplib.privacy.clipping import Batch
from dplib.training.devices import sized_for
from dplib.workloads.diffusion.config import PAPER_SAMPLES
from dplib.workloads.diffusion.marginals import Marginals
from dplib.workloads.diffusion.metrics import quantile
from dplib.workloads.diffusion.windows import WindowShape, without_target

_STEPS_AT_ONCE = 60_000  # hidden steps, over all samples, in one pass: it stays in cache


class Prediction(NamedTuple):
    """Hidden steps, in the data's units."""

    mean: Tensor  # (rows, channels, horizon)
    samples: Tensor  # (rows, channels, horizon, samples)


# Turns a batch and (rows, channels, horizon, samples) normal draws into samples, in so many steps.
Predict = Callable[[Batch, Tensor, int], Prediction]


@dataclass(frozen=True)
class Forecaster:
    """Predicts the hidden steps of any number of windows, on the model's device."""

    predict: Predict
    shape: WindowShape
    format: SeriesFormat
    sampling_steps: int
    device: torch.device
    marginals: Callable[[Batch], Marginals] | None = None  # None, if the model only samples
    unblended: "Forecaster | None" = None  # of a blend, the trained model alone

    @property
    def floor(self) -> float:
        """The least value that a reading can have."""
        return -torch.inf if self.format.keeps_negatives else 0.0

    def floored(self, values: Tensor) -> Tensor:
        """(rows, channels, ...) figures, with none below zero in a channel that is never so."""
        format = self.format
        signed = [format.of_column(name).keeps_negatives for name in format.values]
        if all(signed) or not any(signed):
            return values.clamp(min=self.floor)
        pairs = zip(values.unbind(1), signed, strict=True)
        return torch.stack([each if may_be else each.clamp(min=0) for each, may_be in pairs], 1)

    @property
    def cost_of_mean(self) -> tuple[int, int]:
        """The samples and sampling steps behind a mean. Only the paper's model needs any."""
        return (PAPER_SAMPLES, self.sampling_steps) if self.shape.masks == "paper" else (1, 0)

    def means(self, batch: Batch, generator: torch.Generator) -> Tensor:
        """The mean of each hidden step."""
        samples, steps = self.cost_of_mean
        return replace(self, sampling_steps=steps).sample(batch, samples, generator).mean

    @torch.no_grad()
    def quantiles(
        self, batch: Batch, levels: Sequence[float], samples: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Each hidden step's mean and quantiles, from `samples` draws if there are no marginals."""
        if not self.marginals:
            mean, draws = self.sample(batch, samples, generator)
            return mean, torch.stack([quantile(draws, level) for level in levels], 3)
        pieces = (self.marginals(piece) for _, piece in self._pieces(batch, len(levels)))
        return self._joined([(each.mean, each.at(levels)) for each in pieces])

    def sample(self, batch: Batch, samples: int, generator: torch.Generator) -> Prediction:
        """Draw `samples` values for each hidden step."""
        return self(batch, torch.randn(*batch["wanted"].shape, samples, generator=generator))

    @torch.no_grad()
    def __call__(self, batch: Batch, noise: Tensor) -> Prediction:
        """A sample for each normal draw in `noise`. The model is not shown the truth."""
        pieces = [
            self.predict(piece, noise[rows].to(self.device), self.sampling_steps)
            for rows, piece in self._pieces(batch, noise.shape[3])
        ]
        return Prediction(*self._joined(pieces))

    def _pieces(self, batch: Batch, samples: int) -> Iterator[tuple[Tensor, Batch]]:
        shown = without_target(batch)
        steps = sized_for(self.device, _STEPS_AT_ONCE)
        rows_at_once = max(steps // (batch["wanted"][0].numel() * samples), 1)
        for rows in torch.arange(len(batch["wanted"])).split(rows_at_once):
            yield rows, {key: tensor[rows].to(self.device) for key, tensor in shown.items()}

    def _joined(self, pieces: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        mean, rest = (torch.cat(part).cpu() for part in zip(*pieces, strict=True))
        return self.floored(mean), self.floored(rest)
