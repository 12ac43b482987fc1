"""A membership-inference attack: can the model tell its training units from held-out ones?

The attacker holds all of a unit's data, and scores it by how far training lowered its loss. An
attack that fails proves nothing; one that beats the ceiling of epsilon shows a fault.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from dplib.privacy.stream import SecretStream, UnitDraws
from dplib.results.evaluation import FALSE_POSITIVE_RATE, Estimate, Membership, Roc
from dplib.training.objective import Objective

_MOST_UNITS = 800  # of each split
_VALUES = 2_000_000  # of the batches scored in each split, over as many passes as that takes
_MOST_PASSES = 16
_UNITS_AT_ONCE = 128
_RESAMPLES = 200

Scores = NDArray[np.float64]


@torch.no_grad()
def unit_scores(objective: Objective, untrained: nn.Module, device: torch.device) -> Scores:
    """log(loss before training / loss after), on the same draws, for each unit with a loss.

    The loss before training takes out how hard each unit is, which would drown the signal.
    """
    records, stream = objective.records, SecretStream(b"membership")
    count, models = len(records.unit_ids), (untrained.to(device), objective.model.to(device))
    chosen = np.unique(np.linspace(0, count - 1, min(count, _MOST_UNITS)).astype(np.intp))
    losses = torch.zeros(2, count, dtype=torch.float64)
    work = 0
    for number in range(_MOST_PASSES):
        for piece in np.split(chosen, range(_UNITS_AT_ONCE, len(chosen), _UNITS_AT_ONCE)):
            draws = UnitDraws(stream.child(number), records.unit_ids[piece])
            batch, units = records.rows(piece, draws)
            batch = {key: tensor.to(device) for key, tensor in batch.items()}
            for split, model in enumerate(models):
                by_row = objective.loss_fn(model, batch).reshape(len(units), -1).mean(1)
                losses[split].index_add_(0, units, by_row.cpu().double())
            work += sum(tensor.numel() for tensor in batch.values())
        if work >= _VALUES:
            break
    before, after = losses[:, chosen]
    # A loss that can be negative, such as a log-likelihood, is already on a log scale.
    scores = (before - after if (losses < 0).any() else (before / after).log()).numpy()
    return scores[np.isfinite(scores)]


def attack(members: Scores, others: Scores, seed: int = 0) -> Membership | None:
    """The ROC curve, its area, and the true-positive rate at 1% false positives, with intervals."""
    if not (len(members) and len(others)):
        return None
    random = np.random.default_rng(seed)
    resampled = [
        _roc(random.choice(members, len(members)), random.choice(others, len(others)))[2:]
        for _ in range(_RESAMPLES)
    ]
    low, high = np.quantile(resampled, [0.025, 0.975], axis=0).tolist()
    false_positives, true_positives, area, rate = _roc(members, others)
    return Membership(
        members=len(members),
        others=len(others),
        auc=Estimate(value=area, low=low[0], high=high[0]),
        true_positive_rate=Estimate(value=rate, low=low[1], high=high[1]),
        roc=Roc(false=false_positives.tolist(), true=true_positives.tolist()),
    )


def _roc(members: Scores, others: Scores) -> tuple[Scores, Scores, float, float]:
    """scikit-learn's curve. Its checks of the input would take a second over all the resamples."""
    thresholds = np.unique(np.append(members, others))[::-1]
    false, true = (
        np.append(0, len(scores) - np.searchsorted(np.sort(scores), thresholds)) / len(scores)
        for scores in (others, members)
    )
    area = float(np.trapezoid(true, false))
    return false, true, area, float(true[false <= FALSE_POSITIVE_RATE].max())
