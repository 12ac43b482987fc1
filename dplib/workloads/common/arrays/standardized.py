"""The default models of a table, whose features are centred and scaled by paid histograms.

Clipping bounds the length of a gradient, and so that of a row's features. What nearly all rows
share would use up that length, and a number that fills little of its range would get none of it.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dplib.data.table.config import TableFormat
from dplib.training.objective import Statistic
from dplib.workloads.common.arrays.config import TableModel
from dplib.workloads.common.arrays.model import ArrayModel
from dplib.workloads.common.arrays.tables import input_width, places_of
from dplib.workloads.common.arrays.workload import ArrayRecords

_BIAS_INPUT = 0.3
_LEAST_VARIANCE = 0.02  # of one scale of a number, so that a nearly constant one is not blown up
_COUNT_ENTRY = 2.0  # each unit's constant, whose sum counts the units
_ROWS_AT_ONCE = 4096


class RowRamps(nn.Module):
    """Spreads each number over ramps, of which each rises from 0 to 1 across one piece.

    Noise in one weight then bends the fitted line a little, and a tail with few rows continues
    level. The ramps come first, and then the flags and categories of `inputs_of` as they are.
    """

    def __init__(self, format: TableFormat, pieces: int) -> None:
        super().__init__()
        self.numbers, self.pieces = len(format.numbers), pieces

    def forward(self, inputs: Tensor) -> Tensor:
        places = places_of(inputs[:, : self.numbers], self.pieces)
        ramps = (places[..., None] - torch.arange(self.pieces, device=inputs.device)).clamp(0, 1)
        return torch.cat([ramps.flatten(1), inputs[:, self.numbers :]], 1)


class Standardizer(nn.Module):
    """Centres the features of `RowRamps`, and scales them so that a row's norm is about 1.

    Each number gets the variance of a category with many even values. A missing one is at the
    centre. A constant is appended, for the bias.

    Attributes:
        records: The mean number of records that a unit brings to a step.
    """

    centre: Tensor
    scale: Tensor
    records: Tensor
    is_fitted: Tensor

    def __init__(self, format: TableFormat, pieces: int) -> None:
        super().__init__()
        self.numbers, self.pieces = len(format.numbers), pieces
        self.lists = [len(choices) + 1 for choices in format.categories.values()]
        self.ramps = 2 * pieces * self.numbers
        self.width = self.ramps + input_width(format) - self.numbers
        for name in ("centre", "scale"):
            self.register_buffer(name, torch.empty(self.width))
        self.register_buffer("records", torch.tensor(1.0))
        self.register_buffer("is_fitted", torch.tensor(False))
        self._fit(torch.zeros(self.width + 2 * self.numbers), noise=0.0)  # to even histograms

    def forward(self, features: Tensor) -> Tensor:
        scaled = torch.addcmul(-self.centre * self.scale, features, self.scale)
        known = self._known(features).repeat_interleave(2 * self.pieces, 1)
        constant = torch.full_like(scaled[:, :1], _BIAS_INPUT)
        return torch.cat([scaled[:, : self.ramps] * known, scaled[:, self.ramps :], constant], 1)

    def statistic(self, records: ArrayRecords) -> Statistic:
        """Each unit's mean of its rows' histograms, its number of records, and a constant.

        One row's histogram of one column, on one scale, is non-negative and sums to at most 1. So
        does a mean of them, and its norm is at most 1.
        """
        bound = math.sqrt(2 * self.numbers + len(self.lists) + 1 + _COUNT_ENTRY**2)
        noise = 0.0

        def by_unit() -> Tensor:
            owners = torch.from_numpy(records.owners)
            sums = torch.zeros(len(records.unit_ids), self.width + 2 * self.numbers + 2)
            for rows in torch.arange(len(owners)).split(_ROWS_AT_ONCE):
                sums[:, :-2].index_add_(0, owners[rows], self._bins(records.features_of(rows)))
            counts = owners.bincount()
            sums /= counts[:, None]
            sums[:, -2], sums[:, -1] = (counts / records.per_unit).clamp(max=1), _COUNT_ENTRY
            return sums.div_(bound)

        def take_noise(deviation: float) -> None:
            nonlocal noise
            noise = deviation

        def take(total: Tensor) -> None:
            if self.is_fitted:  # the weights at the start were trained on the present features
                return
            one = max(float(total[-1]) / _COUNT_ENTRY, 1 / bound)  # the sum if all units have a 1
            self._fit(total[:-2] / one, noise / one)
            self.records.fill_(max(min(float(total[-2]) / one, 1) * records.per_unit, 1))
            self.is_fitted.fill_(True)

        return Statistic(by_unit, take, take_noise)

    def _known(self, features: Tensor) -> Tensor:
        return 1 - features[:, self.ramps : self.ramps + self.numbers]

    def _bins(self, features: Tensor) -> Tensor:
        """The same features, with each set of ramps turned into weights on its knots."""
        known = self._known(features)[:, :, None, None].expand(-1, -1, 2, 1)
        ramps = features[:, : self.ramps].reshape(len(features), self.numbers, 2, self.pieces)
        knots = torch.cat([known, ramps], 3) - F.pad(ramps, (0, 1))
        return torch.cat([knots.flatten(1), features[:, self.ramps :]], 1)

    def _fit(self, means: Tensor, noise: float) -> None:
        """Set the centre and the scale from the means of `_bins`, each with so much `noise`."""
        sizes = [2 * self.numbers * (self.pieces + 1), self.numbers, *self.lists]
        knots, missing, *lists = means.float().cpu().split(sizes)
        missing = missing.clamp(0, 1)
        known = (1 - missing).clamp(min=0.05).repeat_interleave(2)[:, None]
        shares = _onto_simplex(knots.reshape(2 * self.numbers, self.pieces + 1) / known)
        ramps = (1 - shares.cumsum(1)[:, :-1]).clamp(0, 1)
        variances = (ramps * (1 - ramps)).sum(1, keepdim=True)
        squares = 0.5 / (variances + _LEAST_VARIANCE + self.pieces * noise)
        others = torch.cat([missing, *map(_onto_simplex, lists)])
        total = (known * variances * squares).sum() + (others * (1 - others)).sum()
        scales = [squares.sqrt().expand_as(ramps).flatten(), torch.ones_like(others)]
        self.centre.copy_(torch.cat([ramps.flatten(), others]))
        self.scale.copy_(torch.cat(scales) / total.clamp(min=0.25).sqrt())


def _onto_simplex(values: Tensor) -> Tensor:
    """The nearest shares that sum to 1 along the last dimension. Most noise on empty bins goes."""
    sizes = torch.arange(1, values.shape[-1] + 1)
    excess = (values.sort(descending=True).values.cumsum(-1) - 1) / sizes
    return (values - excess.amax(-1, keepdim=True)).clamp(min=0)


class StandardizedNetwork(nn.Module):
    """outputs = offset + linear(x), for standardised features x, from a start of zero.

    An MLP adds hidden tanh units to x, so it begins as the linear model and seldom does worse.
    """

    offset: Tensor

    def __init__(self, format: TableFormat, settings: TableModel, outputs: int) -> None:
        super().__init__()
        self.standardizer = Standardizer(format, settings.pieces)
        width, hidden = self.standardizer.width + 1, settings.width * (settings.name == "mlp")
        self.hidden = nn.Linear(width, hidden, bias=False) if hidden else None
        self.linear = nn.Linear(width + hidden, outputs, bias=False)
        nn.init.zeros_(self.linear.weight)
        if self.hidden:
            nn.init.normal_(self.hidden.weight)  # for features of norm 1
        self.register_buffer("offset", torch.zeros(outputs))

    def forward(self, features: Tensor) -> Tensor:
        x = self.standardizer(features)
        if self.hidden:
            x = torch.cat([x, self.hidden(x).tanh() / math.sqrt(self.hidden.out_features)], 1)
        return self.offset + self.linear(x)


def standardized_model(format: TableFormat, settings: TableModel, outputs: int) -> ArrayModel:
    """A new model from the rows of `inputs_of`, drawn from torch's global generator."""
    network = StandardizedNetwork(format, settings, outputs)
    return ArrayModel(network, RowRamps(format, settings.pieces))
