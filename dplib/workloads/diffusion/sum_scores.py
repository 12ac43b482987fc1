"""Score the sum of the units that share an origin, which is what a feeder carries.

The units' own errors largely cancel in a sum. What is left is the error that they share, as when
the weather turns, and a model that is good for each home can be poor at that.
"""

import numpy as np
import torch
from torch import Tensor

from dplib.data.series.panel import Panel
from dplib.evaluation.bootstrap import ClusterBootstrap, Floats
from dplib.workloads.diffusion.backtests import Backtest
from dplib.workloads.diffusion.forecaster import Forecaster
from dplib.workloads.diffusion.results import COVERAGE, SUM_BIAS, SUM_ERROR, SUM_RATIO, SumScores
from dplib.workloads.diffusion.sums import sum_of


def score_sums(
    forecaster: Forecaster,
    panel: Panel,
    forecasts: Backtest,
    means: dict[str, Tensor],
    scale: Tensor,
    seed: int,
) -> SumScores:
    """Each method's summed `means`, and the interval that `dplib forecast --sum` would give.

    Whole days are resampled, since all the units of a sum share a day's weather.
    """
    batch, shape = forecasts.batch, forecaster.shape
    starts, sum_of_row = batch["start"].unique(return_inverse=True)
    days = ClusterBootstrap(starts.numpy() // max(shape.period, shape.horizon), seed)

    def summed(values: Tensor) -> Tensor:
        """(origins, channels, horizon), each over the units that have a reading there."""
        terms = (values / scale).where(batch["wanted"], 0).double()
        return terms.new_zeros(len(starts), *terms.shape[1:]).index_add(0, sum_of_row, terms)

    def total(terms: Tensor) -> Floats:
        return days.sums(terms.sum((1, 2)).double().numpy())

    truth, steps = summed(batch["target"]), total(summed(batch["wanted"].double()) > 0)
    errors = {method: summed(each) - truth for method, each in means.items()}
    load, naive = total(truth.abs()), total(errors["seasonal_naive"].square())
    covered, judged = _covered(forecaster, panel, forecasts, means["model"], starts)
    with np.errstate(divide="ignore", invalid="ignore"):  # without any load, there is no share
        figures = {
            method: {
                SUM_ERROR.key: np.sqrt(total(each.square()) * steps) / load,
                SUM_RATIO.key: np.sqrt(total(each.square()) / naive),
                SUM_BIAS.key: total(each) / load,
            }
            for method, each in errors.items()
        }
        figures["model"][COVERAGE.key] = days.means(covered, judged)
    return SumScores(
        methods={
            method: {key: days.estimate(each) for key, each in own.items()}
            for method, own in figures.items()
        },
        units=int(torch.bincount(sum_of_row).max()),
        origins=len(starts),
        days=days.clusters,
    )


def _covered(
    forecaster: Forecaster, panel: Panel, forecasts: Backtest, means: Tensor, starts: Tensor
) -> tuple[Floats, Floats]:
    """For each origin, the steps within the 90% interval, and the steps that were judged.

    The sum is of the units that were read throughout the horizon, whose truth is known.
    """
    batch, counts = forecasts.batch, np.zeros((2, len(starts)))
    is_whole = batch["wanted"].flatten(1).all(1)
    for number, start in enumerate(starts.tolist()):
        if (rows := is_whole & (batch["start"] == start)).any():
            members, origin = forecasts.units[rows.numpy()], start + forecaster.shape.context
            found = sum_of(forecaster, panel, members, means[rows], origin)
            low, high = found.at((0.05, 0.95)).unbind(2)
            truth = batch["target"][rows].sum(0)
            counts[:, number] = ((low <= truth) & (truth <= high)).sum().item(), truth.numel()
    return counts[0], counts[1]
