"""Whether a classifier is worth having, and what is wrong with its labels and its risks."""

from collections.abc import Iterator, Sequence

from dplib.report.findings import Finding, Kind
from dplib.report.results import ExperimentResult
from dplib.report.scores import Score, as_score, beats, score_of
from dplib.results.metrics import Metric
from dplib.workloads.classification.results import (
    AUROC,
    BASELINES,
    YARDSTICKS,
    ClassificationScores,
)

Labels = ExperimentResult[ClassificationScores]

_LEAST_GAIN = 0.5  # over the majority class, as a share of what a model without privacy gains
_LEAST_RECORDS = 5  # of a class, for it to mean anything that none is right
_LEAST_OUTCOMES, _MOST_BIAS = 20, 2.0  # for a finding on the mean risk, and the factor allowed
_MOST_NAMED = 5

FAR_SHORT = Kind(
    "The model falls far short of what the data allows",
    "privacy.epsilon",
    "Remove any `training` keys, whose defaults follow the population, or start from a pretrained "
    "`model`. An arm with `privacy: none` shows whether a higher `privacy.epsilon` would help.",
)
NEVER_RIGHT = Kind(
    "A class is never predicted right",
    "logit_adjustment",
    "If it is rare, set `logit_adjustment` to 1, or give `dplib predict` a `--threshold`. "
    "Neither trains again.",
)
BIASED = Kind(
    "The probabilities are not true risks",
    "training.clip_norm",
    "They may still rank well, so choose a threshold from the table in the experiment's section. "
    "Clipping biases them, and a higher `training.clip_norm` does so less.",
)


def baseline_scores(result: Labels, metric: Metric) -> dict[str, Score]:
    """Each baseline's figure in a metric. An earlier dplib measured fewer."""
    methods = result.scores.methods
    found = {
        name: as_score(own.get(metric.key)) for name, own in methods.items() if name != "model"
    }
    return {name: score for name, score in found.items() if score}


def shortfall(result: Labels, metric: Metric) -> str | None:
    """Why beating the free baselines in this metric is no win, if it is none."""
    scores, own = baseline_scores(result, metric), score_of(result, metric)
    best = max(scores.keys() & YARDSTICKS, key=lambda name: scores[name].value, default=None)
    if own and best and beats(metric, scores[best], own):
        least, most = scores["majority"].value, scores[best].value
        if 0 <= own.value - least < _LEAST_GAIN * (most - least):
            share = (own.value - least) / (most - least)
            return f"over the majority class it gains only {share:.0%} as much as {BASELINES[best]}"
    missed, classes = len(result.scores.never_right), len(result.scores.present)
    if classes > 3 and missed > classes / 2:
        return f"it gets {missed} of {classes} classes wrong every time"
    return None


def ranks_well(result: Labels) -> bool:
    """Whether the probabilities are of use, whatever the labels are."""
    own, scores = score_of(result, AUROC), baseline_scores(result, AUROC)
    if own is None or shortfall(result, AUROC):
        return False
    return all(beats(AUROC, own, scores[name]) for name in scores.keys() - YARDSTICKS)


def label_findings(scores: ClassificationScores) -> Iterator[Finding]:
    """What is wrong with the first repeat's labels and probabilities."""
    if missed := [name for name in scores.never_right if scores.tally(name)[1] >= _LEAST_RECORDS]:
        yield Finding(NEVER_RIGHT, f"no held-out record of {listed(missed)} gets its label")
    if scores.rarest and (means := mean_risk(scores)):
        predicted, observed = means
        is_off = not 1 / _MOST_BIAS < predicted / max(observed, 1e-9) < _MOST_BIAS
        if is_off and scores.tally(scores.rarest)[1] >= _LEAST_OUTCOMES:
            yield Finding(
                BIASED,
                f"the mean probability of {scores.rarest} is {predicted:.1%}, and {observed:.1%} "
                "of the held-out records have that class",
            )


def mean_risk(scores: ClassificationScores) -> tuple[float, float] | None:
    """The model's mean probability of the positive class, and the share that has that class."""
    if not (scores.positive and (bins := scores.calibration.get("model"))):
        return None
    records = sum(each.records for each in bins)
    predicted = sum(each.predicted * each.records for each in bins) / records
    return predicted, scores.tally(scores.positive)[1] / records


def listed(names: Sequence[str]) -> str:
    """A few names, and a count of the rest."""
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
