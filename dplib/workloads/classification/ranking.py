"""How well the probability of one class ranks the records, whatever label is predicted."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from dplib.evaluation.bootstrap import ClusterBootstrap, Floats
from dplib.workloads.classification.results import CalibrationBin, PrecisionRecall

_RESAMPLES_AT_ONCE = 128
_MOST_POINTS = 100  # of a precision-recall curve
_MOST_BINS, _LEAST_IN_A_BIN = 10, 20


def auroc_and_average_precision(
    risks: Floats, is_positive: NDArray[np.bool_], resampled: ClusterBootstrap
) -> tuple[Floats, Floats]:
    """Both figures on the data as it is, then on each resample. They are NaN without both kinds."""
    # Only a positive record's risk can add to either figure. So the records are counted in bins,
    # from the highest risk down: those above the first such risk, those at it, and so on.
    levels = np.unique(-risks[is_positive])
    bins = sum(np.searchsorted(levels, -risks, side) for side in ("left", "right"))
    shape = (2 * len(levels) + 1, resampled.clusters)
    places = (bins, resampled.cluster_of_row)
    of_all, of_positives = (
        csr_array((1.0 * counted, places), shape) for counted in (np.ones(len(risks)), is_positive)
    )
    aurocs, precisions = [], []
    for start in range(0, len(resampled.weights), _RESAMPLES_AT_ONCE):
        weights = resampled.weights[start : start + _RESAMPLES_AT_ONCE].T.copy()
        everyone, positives = of_all @ weights, (of_positives @ weights)[1::2]  # (bins, resamples)
        flagged, hits = everyone.cumsum(0)[1::2], positives.cumsum(0)
        total, others = positives.sum(0), everyone.sum(0) - positives.sum(0)
        outranked = others - (flagged - hits) + (everyone[1::2] - positives) / 2  # a tie is half
        with np.errstate(invalid="ignore"):
            aurocs.append((positives * outranked).sum(0) / (total * others))
            precisions.append((positives * hits / flagged.clip(min=1)).sum(0) / total)
    auroc = np.concatenate(aurocs) if np.isfinite(risks).all() else resampled.sums(risks) * np.nan
    return auroc, np.where(np.isnan(auroc), np.nan, np.concatenate(precisions))


def precision_recall(risks: Floats, is_positive: NDArray[np.bool_]) -> list[PrecisionRecall]:
    """What flagging the records at or above a threshold gives, at evenly spaced recalls."""
    own, everyone = np.sort(risks[is_positive]), np.sort(risks)
    picks = np.linspace(0, len(own) - 1, min(len(own), _MOST_POINTS)).round().astype(int)
    thresholds = np.unique(own[picks])[::-1]
    hits, flagged = (len(each) - np.searchsorted(each, thresholds) for each in (own, everyone))
    return [
        PrecisionRecall(threshold=at, precision=right / said, recall=right / len(own))
        for at, right, said in zip(thresholds, hits, flagged, strict=True)
    ]


def calibration(risks: Floats, happened: NDArray[np.bool_]) -> list[CalibrationBin]:
    """The mean risk and the share of outcomes, in bins of rising risk.

    A bin holds as many expected outcomes as the next. Bins of as many records would put nearly all
    of a rare outcome into the last one.
    """
    count = int(np.clip(risks.sum() // _LEAST_IN_A_BIN, 2, _MOST_BINS))
    ordered = np.sort(risks)
    ends = np.searchsorted(ordered.cumsum(), risks.sum() * np.arange(1, count) / count)
    bins = np.searchsorted(ordered[ends.clip(max=len(risks) - 1)], risks)
    return [
        CalibrationBin(
            predicted=risks[own].mean(), observed=happened[own].mean(), records=own.sum()
        )
        for own in (bins == number for number in np.unique(bins))
    ]
