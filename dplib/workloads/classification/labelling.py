"""From a classifier's logits to its labels: paid class counts, logit adjustment and thresholds.

All of this changes only which label is chosen. The probabilities stay those of the model.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import softmax
from torch import Tensor

from dplib.errors import InputError
from dplib.evaluation.bootstrap import Floats, Integers
from dplib.params.fields import NonNegative, Number, Probability, Settings, suggest
from dplib.workloads.classification.config import Strength
from dplib.workloads.common.predictor import RecordOptions, Request

RARE = 0.5  # of an even share of the records, below which a class is rare

_DEVIATIONS = 3  # of its noise, above which a count is not that of an empty class


class ClassCounts(Settings):
    """How many training units each class has, with Gaussian noise of deviation `noise`.

    A unit whose records are of several classes is shared out among them.
    """

    counts: tuple[Number, ...]
    noise: NonNegative = 0.0


class Adjustment(NamedTuple):
    """Logit adjustment (Menon and others, 2021): each logit loses `strength` times log(count).

    `auto` moves only the rare classes: by the log of how far each is below being no longer rare,
    and then by up to `bias` more.
    """

    counts: ClassCounts
    strength: Strength
    bias: float = 0.0  # how far clipping has lowered the logit of a very rare class
    released: tuple[float, ...] = ()  # a release's offsets, which no later rule changes

    @property
    def offsets(self) -> Floats:
        """What is added to the logits before the highest is chosen. The least of them is 0."""
        if self.released:
            return np.array(self.released)
        counts, noise = np.array(self.counts.counts), self.counts.noise
        floored = counts.clip(min=max(noise, 1))
        if self.strength != "auto":
            return self.strength * np.log(floored.max() / floored)
        # An empty class would get the largest offset, and could then take every record.
        is_seen = counts > _DEVIATIONS * noise
        rare = RARE * floored[is_seen].mean() if is_seen.any() else 1
        shortfall = is_seen * np.log(rare / floored).clip(min=0)
        return shortfall + (2 * shortfall).clip(max=self.bias)

    def at(self, strength: Strength) -> "Adjustment":
        """The same model's adjustment at another strength."""
        return Adjustment(self.counts, strength, self.bias)

    def of_baseline(self, counts: Integers) -> "Adjustment":
        """The like for a model that was fitted to these counts, with no clipping to make up for."""
        strength = self.strength if self.strength == "auto" else min(self.strength, 1)
        return Adjustment(ClassCounts(counts=tuple(counts.tolist())), strength)


def rarest_class(counts: Floats | Integers) -> int | None:
    """The class with the lowest count above zero, if that class is rare."""
    rarest = int(np.where(counts > 0, counts, np.inf).argmin())
    return rarest if 0 < counts[rarest] < RARE * counts[counts > 0].mean() else None


class LabelOptions(RecordOptions):
    """The options of `dplib predict` for a classifier."""

    threshold: Probability | None = None
    positive: str | int | None = None  # the class that `threshold` is for
    logit_adjustment: Strength | None = None


def columns(classes: Sequence[str]) -> dict[str, type[pl.DataType]]:
    """The columns of `predictions`."""
    # With a prefix, no class's name is taken for a formula, or clashes with `label`.
    return {"label": pl.String} | {f"p_{name}": pl.Float32 for name in classes}


def predictions(
    logits: Tensor, classes: Sequence[str], offsets: Floats, flagged: tuple[int, float] | None
) -> pl.DataFrame:
    """Each record's label, and the probability of each class.

    `flagged` is a class and a threshold. That class is then the label just where its probability
    reaches the threshold.
    """
    plain = logits.cpu().double().numpy()
    chances, preferences = softmax(plain, axis=1).astype(np.float32), plain + offsets
    if flagged:
        positive, threshold = flagged
        preferences[:, positive] = np.where(chances[:, positive] >= threshold, np.inf, -np.inf)
    labels = pl.DataFrame({"label": classes})[preferences.argmax(1)]
    return labels.hstack(pl.DataFrame(chances, [*columns(classes)][1:], orient="row"))


def flagged_class(
    request: Request, classes: Sequence[str], counts: ClassCounts | None
) -> tuple[int, float] | None:
    """The class and the threshold that a request names, if it has a threshold."""
    threshold, positive = request.options.threshold, request.options.positive
    the_threshold, the_class = map(request.option, ("threshold", "positive"))
    if threshold is None:
        if positive is not None:
            raise InputError(f"{the_class} names the class of a {the_threshold}; give one too")
        return None
    if positive is not None:
        if (name := str(positive)) not in classes:
            raise InputError(
                f"{the_class} is not a class of this model; {suggest(name, [*classes])}"
            )
        return classes.index(name), threshold
    # Where the first of two classes is the rare one, the usual choice of the second would surprise.
    if len(classes) > 2 or (counts and rarest_class(np.array(counts.counts).clip(min=1)) == 0):
        raise InputError(
            f"say which class {the_threshold} is for, with {the_class}; choose from "
            f"{', '.join(classes)}"
        )
    return 1, threshold
