"""What the course of a clipping threshold says about a training."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dplib.evaluation.gradients import Columns
from dplib.params.training import LEAST_LOSS

CLEAR_MODE = 4  # deviations of the noise


def threshold_warnings(record: Mapping[str, Any]) -> list[str]:
    """What went wrong, judged from public and noised figures alone."""
    warnings = []
    for survey, votes in record["histograms"].items():
        top, noise = int(np.argmax(votes)), record["vote_noise_std"]
        if votes[top] < CLEAR_MODE * noise:
            warnings.append(
                f"the {survey} histogram's top bin has {votes[top]:.1f} votes, against noise of "
                f"{noise:.2g}, so its value of {record['bins'][top]:g} may be chance; raise "
                "`training.batch_size`"
            )
        elif top in (0, len(votes) - 1):
            rescaled = (
                "the local learning rate or the loss" if survey == "threshold" else "the loss"
            )
            warnings.append(
                f"the {survey} histogram peaks in its end bin, {record['bins'][top]:g}, and the "
                f"right value may lie beyond; rescale {rescaled}"
            )
    read = {"dp_lac": record["public_loss"], "dp_clac": record["noised_loss"][:-1]}
    if any(loss is None or loss <= LEAST_LOSS for loss in read.get(record["rule"], ())):
        warnings.append(
            "the loss reached zero or was not finite, so its ratios say nothing of the threshold; "
            "for a loss that can be negative, or for few units in a step, use the rule `quantile`"
        )
    floor = record["floor"]
    if floor and floor < record["clip_norm"][0] and floor in record["clip_norm"]:
        warnings.append(
            f"the threshold hit its floor of {floor:.3g} after {record['clip_norm'].index(floor)} "
            "updates. Unless the loss fell as far, noise in the loss drove it there; set "
            "`training.threshold.ratchet: false`, or raise `training.batch_size`"
        )
    return warnings


def clipped_share(history: Columns, steps: int) -> list[float | None]:
    """For each step, the share of its units that were shortened. It is exact, and private."""
    units = np.bincount(history["step"], minlength=steps)
    shortened = np.bincount(history["step"], ~(history["kept"] >= 1), minlength=steps)
    return [
        float(some / all_) if all_ else None for some, all_ in zip(shortened, units, strict=True)
    ]
