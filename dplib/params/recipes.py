"""Training defaults that follow from public figures: the population, the budget and the model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dplib.params.training import Training

USUAL_MU = 0.648  # of epsilon 3 at delta 1e-6, for an experiment that has no budget to go by


@dataclass(frozen=True)
class Recipe:
    """Values for the keys of `training` that the user left out.

    A recipe that names an optimiser hangs together, so it is dropped as a whole if the user chose
    the optimiser, the rate or an adaptive threshold. The experiment's fixed defaults then hold.

    Attributes:
        values: The defaults, by key. A `batch_size` of all the units takes every unit in each step.
        tau: For SGD at a constant rate, the deviation of the noise that the whole run leaves in
            each weight. The learning rate follows from it, and from the final steps and clip norm.
        most_step: The most that the rate from `tau`, times the clip norm, may be. With many units
            the noise no longer limits the rate, and the loss's curvature does.
        plain_rate: The learning rate of a twin that neither clips nor adds noise.

    Example:
        >>> sgd = {"optimizer": "sgd", "momentum": 0.8, "schedule": "constant", "ema": 0.0}
        >>> head = Recipe(sgd | {"steps": 40, "batch_size": 3000, "clip_norm": 0.1}, tau=2)
        >>> round(head.fill(Training(), units=3000, mu=0.7).learning_rate)
        210
    """

    values: Mapping[str, Any] = field(default_factory=dict)
    tau: float | None = None
    most_step: float = float("inf")
    plain_rate: float | None = None

    def fill(self, training: Training, units: float, mu: float, clips: bool = True) -> Training:
        """Return `training` with these defaults, for about `units` units and a budget of `mu`."""
        is_users_own = {"optimizer", "learning_rate"} & training.model_fields_set
        is_adaptive = training.rule(has_public=False) != "fixed"
        if "optimizer" in self.values and (is_users_own or is_adaptive):
            return training
        training = training.with_defaults(**self.values)
        if self.plain_rate and not clips:
            return training.with_defaults(learning_rate=self.plain_rate)
        if self.tau:
            # Each step's mean gradient has noise of clip_norm * sqrt(steps) / (mu * units).
            step = min(
                self.tau * (1 - training.momentum) * mu * units / training.steps, self.most_step
            )
            rate = step / float(training.clip_norm)
            return training.with_defaults(learning_rate=float(f"{rate:.3g}"))
        return training


def batch_size_for(training: Training, units: float, mu: float, most: int) -> int:
    """Return the batch past which a larger one would cut the noise little, up to `most`.

    The noise in a step's mean falls with the batch until the noise multiplier is about 2. The
    batch is a power of two, so that a rough `population` does, and never below the fixed default.
    """
    efficient = 2 * mu * units / math.sqrt(training.steps)
    return max(training.batch_size, min(int(2 ** round(math.log2(max(efficient, 1)))), most))
