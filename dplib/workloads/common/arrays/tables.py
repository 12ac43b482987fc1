"""Models of a table's rows, which are encoded by the declared ranges and categories alone."""

import math

import polars as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dplib.data.table.config import TableFormat
from dplib.workloads.common.arrays.config import TableModel
from dplib.workloads.common.arrays.model import ArrayModel, LinearHead

_DECADES = 3  # of a number's range, that the logarithmic scale spreads out


def inputs_of(table: pl.DataFrame, format: TableFormat) -> Tensor:
    """Each number as a share of its range, then a 1 for each that is missing, then each category.

    A missing number is 0. A category is one-hot, with a last place for a missing one.
    """
    shares = torch.empty(len(table), len(format.numbers))
    for column, (name, (low, high)) in enumerate(format.numbers.items()):
        values = torch.tensor(table[f"number:{name}"].to_numpy(), dtype=torch.float64)
        shares[:, column] = ((values - low) / (high - low)).clamp(0, 1)
    parts = [shares.nan_to_num(0), shares.isnan()]
    for name, choices in format.categories.items():
        places = table[f"category:{name}"].cast(int).fill_null(len(choices))
        parts.append(F.one_hot(torch.tensor(places.to_numpy()), len(choices) + 1))
    return torch.cat(parts, 1)


def columns_of(format: TableFormat) -> list[str]:
    """The columns that a release reads in a table."""
    named = (*format.without_label.numbers, *format.categories, *format.where, format.unit)
    return [*dict.fromkeys(filter(None, named))]


def describe_inputs(format: TableFormat) -> list[str]:
    """The layout of `inputs_of`, as comments for a model card."""
    return [
        f"# A row of `inputs` has {[*format.numbers]!r} as shares of their",
        "# ranges in config.json, then a 1 for each that is missing, then one-hot",
        f"# {[*format.categories]!r}, each with a last place for a missing value.",
    ]


def input_width(format: TableFormat) -> int:
    """The length of one row of `inputs_of`."""
    return 2 * len(format.numbers) + sum(len(choices) + 1 for choices in format.categories.values())


def places_of(shares: Tensor, pieces: int) -> Tensor:
    """(rows, numbers, 2): from 0 to `pieces`, on an even scale and on a logarithmic one."""
    logarithms = torch.log10(1 + (10**_DECADES - 1) * shares) / _DECADES
    return pieces * torch.stack([shares, logarithms], 2)


class RowFeatures(nn.Module):
    """Spreads each number over tents, so that a linear model fits a broken line to it.

    There are two sets, evenly spaced on the number and on its logarithm: a column's tail is
    private, and a heavy one would leave nearly all rows in the first piece. The norm is at most 1.
    """

    def __init__(self, format: TableFormat, pieces: int) -> None:
        super().__init__()
        self.numbers, self.pieces = len(format.numbers), pieces
        self.width = input_width(format) + self.numbers * (2 * pieces + 1)
        self.largest_norm = math.sqrt(2 * self.numbers + len(format.categories))

    def forward(self, inputs: Tensor) -> Tensor:
        shares, flags = inputs[:, : self.numbers], inputs[:, self.numbers :]
        places = places_of(shares, self.pieces)
        knots = torch.arange(self.pieces + 1, device=inputs.device)
        # On a knot, a gradient is that of the piece above it, or at the top of the one below.
        below = places.detach().floor().clamp(max=self.pieces - 1)[..., None]
        above = places[..., None] - below
        tents = (knots == below) * (1 - above) + (knots == below + 1) * above
        known = 1 - flags[:, : self.numbers, None, None]
        return torch.cat([(tents * known).flatten(1), flags], 1) / self.largest_norm


def table_model(format: TableFormat, settings: TableModel, outputs: int) -> ArrayModel:
    """A new model that needs no statistics, drawn from torch's global generator."""
    encoder = RowFeatures(format, settings.pieces)
    if settings.name == "linear":
        return ArrayModel(LinearHead(encoder.width, outputs), encoder)
    hidden = nn.Linear(encoder.width, settings.width, bias=False)  # a column's sum is one
    nn.init.normal_(hidden.weight, std=0.5)  # for features of norm 1
    return ArrayModel(nn.Sequential(hidden, nn.Tanh(), nn.Linear(settings.width, outputs)), encoder)
