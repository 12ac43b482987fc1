"""Forecast errors for each held-out unit, to be clipped, noised and published.

The workspace's own evaluation cannot serve: it spreads its windows over all units and scales by
the training data, so there one unit changes the others' figures.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dplib.data.series.panel import Panel
from dplib.privacy.clipping import Batch
from dplib.privacy.stream import SecretStream, UnitDraws
from dplib.workloads.diffusion.baselines import mean_profile
from dplib.workloads.diffusion.forecaster import Forecaster
from dplib.workloads.diffusion.metrics import SCORED_LEVELS, quantile_errors, sample_errors
from dplib.workloads.diffusion.records import WindowRecords
from dplib.workloads.diffusion.windows import covariate_inputs, hidden_positions, hide_steps

_WINDOWS_PER_UNIT, _SAMPLES = 8, 20
_LATEST_WINDOWS = 7  # a week, at a horizon of a day
_STEEPNESS = 16  # a squared error a tenth above the baseline's is a loss of 0.82
ERRORS = ("pinball", "rmse", "mae", "crps")  # in the data's units; the other figures are shares
METRICS = (*ERRORS, "coverage")

ByUnit = dict[str, NDArray[np.float64]]


def unit_scores(
    forecaster: Forecaster,
    records: WindowRecords,
    stream: SecretStream,
    rivals: Mapping[str, Forecaster] | None = None,
) -> ByUnit:
    """Each metric, for each unit that has a reading to score, from that unit's data alone.

    For each of the `rivals`, `beats_NAME` is 1 if the unit's pinball loss is lower than under that
    one, 0 if it is higher, and a half otherwise. A small gain would drown in the noise of a mean.
    """
    shape, rows = records.shape, _WINDOWS_PER_UNIT if forecaster.format.unit else 1
    records, rivals = replace(records, per_unit=rows), rivals or {}
    positions = hidden_positions("forecast", shape, torch.empty(rows, 0))
    scores: dict[str, list[float]] = {key: [] for key in (*METRICS, *map(_beats, rivals))}
    # One unit to a call, so that even a model that mixes its rows cannot mix units.
    for unit in np.arange(len(records.unit_ids))[:, None]:
        draws = UnitDraws(stream, records.unit_ids[unit])
        windows, starts = records.windows(unit, draws)
        batch = hide_steps(windows, starts, positions) | records.covariates(unit, starts)
        if not batch["wanted"].any():
            continue
        noise = draws.normal("noise", *batch["wanted"].shape, _SAMPLES)[0].float()
        with stream.child(int(draws.unit_ids[0])).seeding_torch(forecaster.device):
            own = _errors(forecaster, batch, noise)
            for name, rival in rivals.items():
                theirs = _errors(rival, batch, noise)["pinball"]
                own[_beats(name)] = (
                    1 + np.sign(np.nan_to_num(theirs - own["pinball"], nan=-1))
                ) / 2
        for metric, value in own.items():
            scores[metric].append(value)
    means = {metric: np.array(values, dtype=np.float64) for metric, values in scores.items()}
    return means | {"rmse": np.sqrt(means["rmse"])}


def _beats(rival: str) -> str:
    return f"beats_{rival}"


def _errors(forecaster: Forecaster, batch: Batch, noise: Tensor) -> dict[str, float]:
    if forecaster.marginals:
        found = forecaster.quantiles(batch, SCORED_LEVELS, _SAMPLES, torch.Generator())
        terms = quantile_errors(*found, batch["target"])
    else:
        terms = sample_errors(*forecaster(batch, noise), batch["target"])
    return {metric: float(terms[metric][batch["wanted"]].mean()) for metric in METRICS}


def latest_losses(forecaster: Forecaster, panel: Panel) -> NDArray[np.float64]:
    """How each unit's latest forecasts compare with its mean profile: 0.5 if they are as good.

    The comparison takes out the season and the unit's size. Each unit's windows end at its own
    last reading, since the last of the whole panel could be one unit's.
    """
    shape, losses = forecaster.shape, np.full(len(panel.names), np.nan)
    back = shape.length + shape.horizon * np.arange(_LATEST_WINDOWS)
    positions = hidden_positions("forecast", shape, torch.empty(len(back), 0))
    for unit, end in enumerate(panel.first_steps + panel.lengths):
        starts = end - back
        units = np.full(len(back), unit)
        windows = panel.windows(units, starts, shape.length)
        batch = hide_steps(windows, torch.from_numpy(starts), positions)
        batch |= covariate_inputs(panel, units, starts, shape.length)
        if not (wanted := batch["wanted"]).any():
            continue
        with SecretStream(b"service").seeding_torch(forecaster.device):
            means = forecaster.means(batch, torch.Generator().manual_seed(0))
        own, free = (
            (each - batch["target"]).where(wanted, 0).double().square().sum((0, 2))
            for each in (means, mean_profile(batch, shape.period))
        )
        if (varies := free > 0).any():  # of the channels
            shares = (own[varies] / free[varies]).log().mul(_STEEPNESS).sigmoid()
            losses[unit] = shares.nan_to_num(1.0).mean()
    return losses
