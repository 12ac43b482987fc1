"""Forecast errors for each held-out unit, to be clipped, noised and published.

The workspace's own evaluation cannot serve: it spreads its windows over all units and scales by
the training data, so there one unit changes the others' figures.
"""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from dplib.privacy.stream import SecretStream, UnitDraws
from dplib.workloads.diffusion.forecaster import Forecaster
from dplib.workloads.diffusion.metrics import sample_errors
from dplib.workloads.diffusion.records import WindowRecords
from dplib.workloads.diffusion.windows import hidden_positions, hide_steps

_WINDOWS_PER_UNIT, _SAMPLES = 8, 20
METRICS = ("rmse", "mae", "crps", "coverage")


def unit_scores(
    forecaster: Forecaster, records: WindowRecords, stream: SecretStream
) -> dict[str, NDArray[np.float64]]:
    """Each metric, for each unit that has a reading to score, from that unit's data alone."""
    shape, rows = records.shape, _WINDOWS_PER_UNIT if forecaster.format.unit else 1
    records = replace(records, per_unit=rows)
    positions = hidden_positions("forecast", shape, torch.empty(rows, 0))
    scores: dict[str, list[float]] = {metric: [] for metric in METRICS}
    # One unit to a call, so that even a model that mixes its rows cannot mix units.
    for unit in np.arange(len(records.unit_ids))[:, None]:
        draws = UnitDraws(stream, records.unit_ids[unit])
        batch = hide_steps(*records.windows(unit, draws), positions)
        if batch["wanted"].any():
            noise = draws.normal("noise", *batch["wanted"].shape, _SAMPLES)[0].float()
            with stream.child(int(draws.unit_ids[0])).seeding_torch(forecaster.device):
                errors = sample_errors(*forecaster(batch, noise), batch["target"])
            for metric, terms in errors.items():
                scores[metric].append(float(terms[batch["wanted"]].mean()))
    means = {metric: np.array(values, dtype=np.float64) for metric, values in scores.items()}
    return means | {"rmse": np.sqrt(means["rmse"])}
