"""How well the denoiser fits each held-out household, alone and by group."""

import numpy as np
import torch
from torch import nn

from dplib.data import Splits
from dplib.evaluation.bootstrap import Floats
from dplib.evaluation.fairness import Groups, Mean
from dplib.evaluation.groups import group_columns
from dplib.privacy.stream import SecretStream, UnitDraws
from dplib.results.evaluation import Fairness
from dplib.workloads.synthesis.config import SynthesisEvaluation
from dplib.workloads.synthesis.network import loss
from dplib.workloads.synthesis.records import WeekRecords
from dplib.workloads.synthesis.results import DENOISING_LOSS

_WEEKS = 8  # of each unit, with diffusion times that are evenly spread
_UNITS_AT_ONCE = 16


@torch.no_grad()
def unit_losses(generator: nn.Module, records: WeekRecords, stream: SecretStream) -> Floats:
    """Each unit's mean loss, from its own weeks and draws alone."""
    records = WeekRecords(records.weeks, _WEEKS, records.surroundings)
    device, count, losses = next(generator.parameters()).device, len(records.unit_ids), []
    for chosen in np.split(np.arange(count), range(_UNITS_AT_ONCE, count, _UNITS_AT_ONCE)):
        batch, _ = records.rows(chosen, UnitDraws(stream, records.unit_ids[chosen]))
        by_row = loss(generator, {key: each.to(device) for key, each in batch.items()})
        losses.append(by_row.view(-1, _WEEKS).mean(1).cpu())
    return torch.cat(losses).double().numpy()


def by_group(
    tuned: nn.Module,
    untuned: nn.Module,
    test: WeekRecords,
    splits: Splits,
    settings: SynthesisEvaluation,
) -> Fairness | None:
    """A synthetic home belongs to no group, so this asks whose weeks the model has learnt least."""
    if not group_columns(splits["test"].units):
        return None
    stream = SecretStream(f"groups:{settings.seed}".encode())
    after, before = (unit_losses(each, test, stream) for each in (tuned, untuned))

    def figures(mean: Mean) -> dict[str, Floats]:
        key, ones = DENOISING_LOSS.key, np.ones_like(after)
        return {key: mean(after, ones), f"untuned_{key}": mean(before, ones)}

    firsts = {split: splits[split].units for split in ("train", "test")}
    scored = firsts["test"].filter(test.weeks.has(firsts["test"]["unit"]))
    groups = Groups(firsts, scored, np.arange(len(after)), settings.fairness, settings.seed)
    return groups.compare(DENOISING_LOSS, figures)
