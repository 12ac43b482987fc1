"""The histogram of errors that sets an interval's ends after training."""

import sys

import numpy as np
import pytest
import torch
from scipy import stats

from dplib.training import checkpoints
from dplib.training.trainer import Trainer
from dplib.workloads.regression.calibration import ERRORS, error_histograms, interval_ends
from dplib.workloads.regression.model import RegressionHead
from tests.support import stages
from tests.support.workloads import OWN_MODELS


@pytest.mark.parametrize(
    "errors", [stats.norm(0, 1.25), stats.norm(0, 0.2), stats.laplace(0, 2.5), stats.gumbel_r()]
)
def test_the_ends_leave_a_twentieth_of_the_errors_on_each_side(errors):
    drawn = torch.tensor(errors.ppf(np.arange(1, 4000) / 4000))
    total = error_histograms(drawn, torch.arange(len(drawn))).sum(0)
    low, high = interval_ends(1000 * total).tolist()
    assert (interval_ends(total).abs() > torch.tensor([-low, high])).all()  # few units overfit
    assert errors.cdf(low) == pytest.approx(0.05, abs=0.015)
    assert errors.sf(high) == pytest.approx(0.05, abs=0.015)


def test_a_unit_counts_once_whatever_its_errors_are():
    errors = torch.tensor([torch.nan, torch.inf, -1e30, 0.0, 1.0, 1.0, 1.0])
    rows = error_histograms(errors, torch.tensor([0, 0, 0, 0, 1, 1, 1]))
    assert rows.sum(1).tolist() == [1, 1]
    assert rows.norm(dim=1).max() == 1


def test_pure_noise_still_gives_an_interval():
    for total in torch.randn(50, 22, generator=torch.Generator().manual_seed(0)).double() * 30:
        low, high = interval_ends(total).tolist()
        assert -10 <= low <= 0 <= high <= 10


def test_it_is_drawn_once_after_the_last_step_and_never_again_on_resuming(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "table_model", raising=False)
    seen, close = [], Trainer.close

    def watched(trainer):
        assert ERRORS not in trainer.totals
        close(trainer)
        state, ends = checkpoints.state_dict(trainer), trainer.model.quantiles.ends
        seen.append(ends.flatten().tolist())
        assert seen[0] == interval_ends(trainer.totals.pop(ERRORS)).tolist()
        checkpoints.load_state_dict(trainer, state)
        trainer.stream = None  # so that a second draw would fail
        close(trainer)
        seen.append(ends.flatten().tolist())

    monkeypatch.setattr(Trainer, "close", watched)
    stages.run(stages.lay_out(tmp_path, OWN_MODELS["table-amounts"]), "train", "release")
    assert seen == [seen[0]] * 2
    stated = stages.read(tmp_path, "release/main/statement.json")["mechanisms"]
    assert [each["steps"] for each in stated if each.get("statistic") == ERRORS] == [1]


def test_the_last_bits_of_the_labels_noised_sums_do_not_reach_the_weights():
    def taken(factor):
        head = RegressionHead(torch.nn.Identity(), -1, 1)
        mean, deviation = head.statistics(None).values()
        mean.take(torch.tensor([100.1, 33.3 * factor], dtype=torch.float64))
        deviation.take(torch.tensor([44.4 * factor], dtype=torch.float64))
        return head.centre.item(), head.scale.item()

    assert taken(1) == taken(1 + 1e-13)
    assert taken(1)[0] == pytest.approx(33.3 / 100.1)
