"""The forecast error of each group of units, beside seasonal naive's."""

import math

import numpy as np
import torch
from torch import Tensor

from dplib.data import Splits
from dplib.data.series.panel import Panel
from dplib.evaluation.bootstrap import Floats
from dplib.evaluation.fairness import Groups, Mean
from dplib.evaluation.groups import group_columns
from dplib.results.evaluation import Fairness
from dplib.workloads.diffusion.baselines import seasonal_naive
from dplib.workloads.diffusion.config import SeriesEvaluation
from dplib.workloads.diffusion.evaluation import scored_windows, squared_errors
from dplib.workloads.diffusion.forecaster import Forecaster
from dplib.workloads.diffusion.results import RMSE


def by_group(
    forecaster: Forecaster, splits: Splits, test: Panel, scale: Tensor, settings: SeriesEvaluation
) -> Fairness | None:
    """A group that uses more has larger errors under any method, which the ratio takes out."""
    if not group_columns(splits["test"].units) or len(test.names) == 1:
        return None
    shape, generator = forecaster.shape, torch.Generator().manual_seed(settings.seed)
    count = math.ceil(settings.readings / (shape.channels * shape.horizon))
    batch, units = scored_windows(test, shape, "forecast", count, generator)
    points = forecaster.means(batch, generator), seasonal_naive(batch, shape.period)
    errors = [squared_errors(point, batch, scale).numpy() for point in points]
    readings = batch["wanted"].sum((1, 2)).double().numpy()

    def figures(mean: Mean) -> dict[str, Floats]:
        model, naive = (np.sqrt(mean(each, readings)) for each in errors)
        ratio = model / naive
        return {"rmse": model, "seasonal_naive_rmse": naive, "rmse_vs_seasonal_naive": ratio}

    firsts = {split: splits[split].units for split in ("train", "test")}
    groups = Groups(firsts, firsts["test"][units], units, settings.fairness, settings.seed)
    return groups.compare(RMSE, figures)
