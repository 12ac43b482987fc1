"""How long a training would take on this machine, for `dplib plan`.

A few units go through the model twice. Their sums are thrown away, so nothing is noised or charged.
The first pass also pays for what is computed once for each record, such as a frozen encoder's
features. The second costs what every step does.
"""

from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

import numpy as np
import polars as pl

from dplib.data import Split
from dplib.privacy.stream import SecretStream
from dplib.stages.planning import Training
from dplib.training.executor import LocalExecutor
from dplib.training.search import SearchPlan
from dplib.training.trainer import Trainer

_LONG_ENOUGH = 0.4  # seconds of one pass, beside which a call's overhead is small


class _Timing(NamedTuple):
    units: int
    first: float  # seconds
    again: float


def expected_seconds(training: Training) -> float | None:
    """The time of all the repeats of a training, or None where the clients are simulated."""
    experiment, plan, workload = training.experiment, training.plan, training.unstarted
    if experiment.federated and experiment.federated.clients:
        return None
    runs = 1
    if isinstance(plan, SearchPlan):  # each trial is as long as the final run
        runs, plan = len(plan.finals) + 1, plan.finals[0]
    split, model = training.training_split(), workload.build()
    objective = workload.training_objective(model, _some_units(split, 2))
    trainer = Trainer(objective, plan, experiment.runtime)
    assert isinstance(trainer.executor, LocalExecutor)
    local = trainer.executor

    def time(units: int) -> _Timing:
        marks = [perf_counter()]
        records = workload.training_objective(model, _some_units(split, units)).records
        chosen = np.arange(min(units, len(records.unit_ids)))
        for _ in range(2):
            with trainer.in_float32():
                replace(local, records=records).clipped_sum(chosen, SecretStream(), 1.0, {})
            marks.append(perf_counter())
        return _Timing(len(chosen), marks[1] - marks[0], marks[2] - marks[1])

    batch, wanted = max(round(plan.mechanism.expected_batch_size), 1), 1
    timing = time(wanted)  # which also warms the libraries up
    while wanted < batch and (wanted == 1 or timing.first < _LONG_ENOUGH):
        timing = time(wanted := min(4 * wanted, batch))

    passes = runs * plan.mechanism.steps * batch
    if pretraining := getattr(workload, "pretraining", None):
        passes += pretraining.steps * pretraining.batch_size
    seconds = experiment.repeats * passes * timing.again
    if isinstance(split, pl.DataFrame) and timing.first > 3 * timing.again:  # and so no jitter
        seconds += training.units * (timing.first - timing.again)
    return float(seconds / timing.units)


def _some_units(split: Split, units: int) -> Split:
    """A series reads only the units that are drawn, so it needs no cutting."""
    if not isinstance(split, pl.DataFrame):
        return split
    return split.filter(pl.col("unit").is_in(split["unit"].unique().head(units).implode()))


def describe_seconds(seconds: float) -> str:
    """A time in round figures, as in `about 40 minutes`."""
    if seconds < 50:
        return "under a minute"
    amount, unit = (seconds / 60, "minute") if seconds < 5400 else (seconds / 3600, "hour")
    figure = round(float(f"{amount:.1g}" if amount < 10 else f"{amount:.2g}"))
    return f"about {figure:,} {unit}{'s' * (figure > 1)}"
