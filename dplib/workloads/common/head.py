"""A linear head on a pretrained model's features, and the noised sum that centres those."""

import math
import sys
import time
from collections.abc import Callable, Iterator

import polars as pl
import torch
import torch.nn.functional as F
from torch import Tensor

from dplib.training.objective import Statistic
from dplib.workloads.common.arrays.model import LinearHead
from dplib.workloads.common.scoring import units_of

CENTRE = "the centre of the features"  # the statistic, as the statement names it
SHARES = {CENTRE: 0.02}  # of the budget
MOST_FITTED = 20_000  # records, for the logistic regression that a head is compared with

_RADIUS = 1.25  # to which a record's features are clipped; their norm is about 1
_WEIGHT = 0.3  # of the two entries that give the count and the mean square
_NORM = math.sqrt(1 + 2 * _WEIGHT**2)  # the most that a unit's entries can come to
_LEAST_VARIANCE = 1 / 16
_ROWS_AT_ONCE = 256
_QUIET_SECONDS = 30


class StandardizedHead(LinearHead):
    """logits = weight @ ((state - centre) * scale) + 0.1 * bias, from a start of zero.

    Pooled states share one large component, which would use up the clip norm without helping.
    """

    centre: Tensor
    scale: Tensor

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, classes)
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.ones(()))

    def standardize_on(self, states: Tensor) -> None:
        """Take the centre and the scale from the states of public or made-up records."""
        self.centre.copy_(centre := states.mean(0))
        self.scale.copy_(1 / (states - centre).norm(dim=1).mean())

    def standardized(self, states: Tensor) -> Tensor:
        return (states - self.centre) * self.scale

    def forward(self, states: Tensor) -> Tensor:
        return super().forward(self.standardized(states))


class Centring:
    """Moves a head's centre and scale to those of the training units, by one noised sum.

    A unit gives the mean over its records of (x, 0.3, 0.3 |x|^2), where x is a record's features
    under the head's present centre and scale, clipped to the unit ball. With few units the sum is
    mostly noise, and the head stays as it is.

    Args:
        head: Its present centre and scale are public, or were paid for earlier.
        table: The training records, with their `unit`.
        states_of: The pooled states of the records at these positions in `table`.
    """

    def __init__(
        self, head: StandardizedHead, table: pl.DataFrame, states_of: Callable[[Tensor], Tensor]
    ) -> None:
        self._head, self._table, self._states_of = head, table, states_of
        # Kept apart from the head, so that taking the same sum again changes nothing.
        self._centre = head.centre.to("cpu", torch.float64, copy=True)
        self._scale = float(head.scale) / _RADIUS
        self._noise = 0.0

    @property
    def statistics(self) -> dict[str, Statistic]:
        """For an `Objective`."""
        return {CENTRE: Statistic(self._by_unit, self._take, self._take_noise)}

    def _by_unit(self) -> Tensor:
        units = torch.from_numpy(units_of(self._table) - 1)
        counts = units.bincount()
        sums = torch.zeros(len(counts), len(self._centre) + 2, dtype=torch.float64)
        for rows in _with_progress(len(units)):
            x = (self._states_of(rows).cpu().double() - self._centre) * self._scale
            x /= x.norm(dim=1, keepdim=True).clamp(min=1)
            moments = F.pad(x.square().sum(1, keepdim=True), (1, 0), value=1.0)
            sums.index_add_(0, units[rows], torch.cat([x, _WEIGHT * moments], 1))
        return sums / (counts[:, None] * _NORM)

    def _take_noise(self, deviation: float) -> None:
        self._noise = deviation * _NORM

    def _take(self, total: Tensor) -> None:
        summed, (count, squares) = total[:-2] * _NORM, (total[-2:] * _NORM / _WEIGHT).tolist()
        noise, width = self._noise, len(summed)
        count = max(count, 3 * noise / _WEIGHT, 1.0)
        # James and Stein's shrinkage, by two deviations more than the noise's expected square.
        of_noise = (width + 2 * math.sqrt(2 * width)) * noise**2
        signal = max(float(summed.square().sum()) - of_noise, 0.0)
        mean = summed / count * (signal and signal / (signal + of_noise))
        # The scale only ever rises, and no further than the noise allows it to be known.
        variance = (squares / count - float(mean.square().sum())) * _RADIUS**2
        least = max(3 * noise / _WEIGHT / count * _RADIUS**2, _LEAST_VARIANCE)
        self._head.centre.copy_(self._centre + mean / self._scale)
        self._head.scale.fill_(self._scale * _RADIUS / math.sqrt(min(max(variance, least), 1)))


def _with_progress(records: int) -> Iterator[Tensor]:
    """Positions in pieces. Plain lines tell of a long wait, since the steps' own bar is showing."""
    pieces, due = torch.arange(records).split(_ROWS_AT_ONCE), time.monotonic() + _QUIET_SECONDS
    for done, rows in enumerate(pieces):
        if time.monotonic() >= due:
            print(f"Computing features, once only: {done / len(pieces):.0%}", file=sys.stderr)
            due = time.monotonic() + _QUIET_SECONDS
        yield rows
