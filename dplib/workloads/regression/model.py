"""The head of a regression: each row's mean and spread, and two quantiles of the scaled error."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dplib.privacy.clipping import Batch
from dplib.training.objective import Statistic

LEVELS = (0.05, 0.95)
OUTPUTS = 2  # of the network under the head: the standardised mean, and the log of the spread
# The statistics by which labels are standardised, each with its share of the budget.
SHARES = {"the label's mean": 0.01, "the label's mean deviation": 0.01}

_HUBER = 3.0  # deviations, beyond which an error pulls no harder
_LEAST_SCALE, _LEAST_TOTAL = 0.002, 30  # of half the range; the total is about twice its noise
_LOG_SPREADS = (-8, 4)
_SPREAD_WEIGHT, _QUANTILE_WEIGHT = 0.3, 0.3
_NARROW_HUBER, _SKEW_WEIGHT, _LARGEST_ERROR = 1.5, 0.15, 30.0


class RegressionHead(nn.Module):
    """From features to (mean, q05, q95), in the label's own unit and within its range.

    The interval is `mean + spread * z`. All rows share the two values of z, so noise hardly moves
    them, and the interval holds nine labels in ten even if noise has blurred the spread.
    """

    centre: Tensor
    scale: Tensor

    def __init__(self, network: nn.Module, low: float, high: float) -> None:
        super().__init__()
        self.network, self.low, self.high = network, low, high
        self.quantiles = nn.Linear(1, len(LEVELS), bias=False)
        self.quantiles.weight.data.copy_(torch.tensor([[-2.0], [2.0]]))
        self.register_buffer("centre", torch.tensor((low + high) / 2, dtype=torch.float64))
        self.register_buffer("scale", torch.tensor((high - low) / 4, dtype=torch.float64))

    def forward(self, features: Tensor) -> Tensor:
        mean, log_spread, z = self._standardised(features)
        ends = mean[:, None] + log_spread.exp()[:, None] * z.sort(1).values
        outputs = self.centre + self.scale * torch.cat([mean[:, None], ends], 1).double()
        return outputs.clamp(self.low, self.high)

    def loss(self, batch: Batch) -> Tensor:
        """Each row's loss. Every part has a bounded slope, so that clipping seldom biases it."""
        mean, log_spread, z = self._standardised(batch["features"])
        label = ((batch["label"].clamp(self.low, self.high) - self.centre) / self.scale).to(mean)
        error = ((label - mean) / log_spread.exp()).detach()
        # Its slope, 1 - |error|, averages zero where the spread is the mean absolute error.
        spread_loss = (1 - error.abs().clamp(max=4)) * (log_spread - log_spread.detach())
        return (
            F.huber_loss(mean, label, reduction="none", delta=_HUBER)
            + _SPREAD_WEIGHT * spread_loss
            + _QUANTILE_WEIGHT * pinball(z, error).sum(1)
        )

    def scaled_errors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Each label less its mean, in spreads, given the `outputs` of the network alone."""
        label = (labels.clamp(self.low, self.high) - float(self.centre)) / float(self.scale)
        return (label - outputs[:, 0]) / outputs[:, 1].clamp(*_LOG_SPREADS).exp()

    def statistics(
        self, unit_means: Callable[[Callable[[Tensor], Tensor]], Tensor]
    ) -> dict[str, Statistic]:
        """`unit_means(f)` gives each unit's mean of f(label), so that units count alike."""
        middle, radius, count = (self.low + self.high) / 2, (self.high - self.low) / 2, 1.0

        def ones_and_means() -> Tensor:
            means = unit_means(lambda label: ((label - middle) / radius).clamp(-1, 1))
            return torch.stack([torch.ones_like(means), means], 1) / math.sqrt(2)

        def take_mean(total: Tensor) -> None:
            nonlocal count
            count = max(float(total[0]) * math.sqrt(2), 1.0)
            mean = (total[1] * math.sqrt(2) / count).clamp(-1, 1)
            self.centre.copy_(middle + radius * _rounded(mean))

        def deviations() -> Tensor:
            centre = float(self.centre)
            return unit_means(lambda label: ((label - centre) / radius).abs().clamp(max=1))[:, None]

        def take_deviation(total: Tensor) -> None:
            deviation = math.sqrt(math.pi / 2) * total[0].clamp(min=_LEAST_TOTAL) / count
            self.scale.copy_(radius * _rounded(deviation.clamp(_LEAST_SCALE, 1)))

        both = Statistic(ones_and_means, take_mean), Statistic(deviations, take_deviation)
        return dict(zip(SHARES, both, strict=True))

    def _standardised(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, log_spread = self.network(features).unbind(1)
        return mean, log_spread.clamp(*_LOG_SPREADS), self.quantiles(torch.ones_like(mean[:, None]))


class SkewedHead(RegressionHead):
    """A head for networks whose features have a norm of about 1, and labels with a long tail.

    A large error pulls the network no harder than a moderate one, so that little is clipped. That
    would leave a skewed label's mean too low, and a shared multiple of the spread makes up for it.
    Another shared weight bends the network's output, as when effects multiply.
    """

    def __init__(self, network: nn.Module, low: float, high: float) -> None:
        super().__init__(network, low, high)
        self.shape = nn.Linear(1, 2, bias=False)  # the bend, and the mean of the scaled error
        nn.init.zeros_(self.shape.weight)

    def forward(self, features: Tensor) -> Tensor:
        straight, log_spread, z, bend, skew = self._parts(features)
        middle, spread = straight + bend * _bent(straight), log_spread.exp()
        ends = middle[:, None] + spread[:, None] * z.sort(1).values
        outputs = torch.cat([(middle + spread * skew)[:, None], ends], 1)
        return (self.centre + self.scale * outputs.double()).clamp(self.low, self.high)

    def loss(self, batch: Batch) -> Tensor:
        straight, log_spread, z, bend, skew = self._parts(batch["features"])
        label = ((batch["label"].clamp(self.low, self.high) - self.centre) / self.scale).to(z)
        # The bend is kept out of the network's gradient, whose length it would otherwise change.
        middle, spread = straight + bend * _bent(straight.detach()), log_spread.detach().exp()
        error = (label - middle).detach()
        spread_slope = 1 - (error / spread).abs().clamp(max=4)
        skew_slope = (spread * skew.detach() - error).clamp(-_LARGEST_ERROR, _LARGEST_ERROR)
        return (
            F.huber_loss(middle, label, reduction="none", delta=_NARROW_HUBER)
            + _SPREAD_WEIGHT * spread_slope * (log_spread - log_spread.detach())
            + _SKEW_WEIGHT * skew_slope * (skew - skew.detach())
            + _QUANTILE_WEIGHT * pinball(z, error / spread).sum(1)
        )

    def scaled_errors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        straight, bend = outputs[:, 0], float((self.shape.weight.detach()[0, 0] / 2).tanh())
        middle, log_spread = straight + bend * _bent(straight), outputs[:, 1].clamp(*_LOG_SPREADS)
        return super().scaled_errors(torch.stack([middle, log_spread / 2], 1), labels)

    def _parts(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        straight, log_spread, z = self._standardised(features)
        bend, skew = self.shape(torch.ones_like(straight[:, None])).unbind(1)
        # Half the spread's weights is half their noise. The bend stays short of a downward slope.
        return straight, log_spread / 2, z, (bend / 2).tanh(), skew


def _rounded(noised: Tensor) -> Tensor:
    """Drop the last bits of a noised float64, which can give away the sum (Mironov 2012)."""
    return noised.float().double()


def _bent(values: Tensor) -> Tensor:
    """A parabola near zero, whose slope never passes 1."""
    return (1 + values.square()).sqrt() - 1


def pinball(quantiles: Tensor, labels: Tensor) -> Tensor:
    """(rows, levels) losses, whose mean is least at the true quantile of each of `LEVELS`."""
    error, levels = labels[:, None] - quantiles, quantiles.new_tensor(LEVELS)
    return torch.maximum(levels * error, (levels - 1) * error)
