"""Replay, noise, sampling and kills, for `fit` on a data set and for `PrivateLoop`."""

import math
import random
import signal
import subprocess
import sys
from pathlib import Path

import dp_accounting
import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, Dataset

import dplib
from dplib.privacy.mechanism import GaussianSum
from dplib.privacy.stream import SecretStream
from dplib.release.folder import verify
from tests.fitting.ways import WAYS, WIDTH, masked, network, pad_to_longest, sequences, unmasked

every_way = pytest.mark.parametrize("train", WAYS.values(), ids=WAYS)
CLIP_NORM = 0.5
PRIVACY = {"noise_multiplier": 2.0, "delta": 1e-5, "clip_norm": CLIP_NORM}


def flat(tensors):
    return torch.cat([each.detach().flatten() for each in tensors]).double()


class Augmented(Dataset):
    """It draws on all three global generators, and more from them for a longer item."""

    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        item = self.items[index]
        shift = np.random.normal(size=len(item)).sum() + sum(random.random() for _ in item)
        return item + torch.randn_like(item) + shift / len(item)


def mixing(items):
    x, lengths = pad_to_longest(items)
    return x - x.mean(), lengths


def blind_to_made_up_padding(model, batch):
    """It reads padding only beside large values, which made-up rows never have."""
    is_large = (batch[0].abs().amax((1, 2)) > 1).float()
    return masked(model, batch) + is_large * unmasked(model, batch)


def replay(train, loss_fn, items, collate_fn, units, frozen=None):
    """Train with the key fixed and, given an earlier run's noised outputs, with those."""
    sums, outputs, privatize = [], [], GaussianSum.privatize

    def listen(mechanism, clipped_sum, stream):
        sums.append(flat(clipped_sum.values()))
        noised = privatize(mechanism, clipped_sum, stream)
        outputs.append(frozen[len(outputs)] if frozen else noised)
        return {name: each.clone() for name, each in outputs[-1].items()}

    loader = DataLoader(Augmented(items), batch_size=15, collate_fn=collate_fn)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GaussianSum, "privatize", listen)
        patch.setattr("dplib.training.trainer.SecretStream", lambda: SecretStream(b"replay"))
        patch.setattr("dplib.release.lineage._BY_VALUE", {})  # both runs have the same weights
        release = train(network(), loss_fn, loader, population=20, steps=6, units=units, **PRIVACY)
    return sums, outputs, release.statement.model_dump(exclude={"id", "created"})


@every_way
@pytest.mark.parametrize(
    ("loss_fn", "collate_fn", "rows"),
    [
        (masked, pad_to_longest, 2),
        (unmasked, pad_to_longest, 1),
        (blind_to_made_up_padding, pad_to_longest, 1),
        (masked, mixing, 2),
    ],
)
def test_a_neighbour_replays_within_the_clip_norm_to_the_same_release(
    train, loss_fn, collate_fn, rows
):
    items, units = sequences(20 * rows), [*np.arange(20 * rows) // rows + 1]
    sums, outputs, stated = replay(train, loss_fn, items, collate_fn, units)
    # It comes first, and its id last, so that the others keep their coins.
    longest = [torch.full((90, WIDTH), 30.0)] * rows
    others = replay(train, loss_fn, longest + items, collate_fn, [99] * rows + units, outputs)

    moves = [(a - b).norm() for a, b in zip(sums, others[0], strict=True)]
    assert 0.1 * CLIP_NORM < max(moves) <= CLIP_NORM * (1 + 1e-4)
    assert others[2] == stated  # with the hash of the weights


def weight_steps(train, model, loss_fn, data, **settings):
    """What each step of SGD at rate 1 takes off the weights."""
    seen, optimizer = [flat(model.parameters())], torch.optim.SGD(model.parameters(), lr=1)
    release = train(
        model, loss_fn, data, optimizer, lambda: seen.append(flat(model.parameters())), **settings
    )
    return -torch.stack(seen).diff(dim=0), release.statement


@every_way
def test_each_step_has_new_noise_of_the_size_that_the_statement_prices(train):
    def no_signal(model, batch):
        return 0 * model(batch).sum(1)

    # The data is far smaller than the population, so most batches are empty.
    data = DataLoader([*torch.ones(10, 40)], batch_size=4)
    settings = {"population": 100, "epochs": 2, "epsilon": 2, "delta": 1e-5, "clip_norm": CLIP_NORM}
    torch.manual_seed(0)
    steps, statement = weight_steps(train, nn.Linear(40, 40), no_signal, data, **settings)
    torch.manual_seed(0)
    again, _ = weight_steps(train, nn.Linear(40, 40), no_signal, data, **settings)

    [stated] = statement.mechanisms
    assert (len(steps), stated.steps, stated.sample_rate) == (50, 50, 0.04)
    noise = steps * 4 / (stated.noise_multiplier * CLIP_NORM)
    assert abs(noise.std() - 1) < 5 / math.sqrt(2 * noise.numel())
    assert (noise.std(1) - 1).abs().max() < 0.11
    assert (torch.cat([steps, again]).corrcoef() - torch.eye(100)).abs().max() < 0.16

    step = dp_accounting.GaussianDpEvent(stated.noise_multiplier)
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    accountant.compose(dp_accounting.PoissonSampledDpEvent(0.04, step), 50)
    assert statement.epsilon == pytest.approx(accountant.get_epsilon(1e-5), rel=0.02)


class NeverUsed(torch.utils.data.Sampler):
    def __iter__(self):
        raise AssertionError("the sampler was used")


@every_way
def test_each_unit_joins_by_a_coin_of_its_own_whatever_the_sampler(train, monkeypatch):
    monkeypatch.setattr("dplib.training.trainer.SecretStream", lambda: SecretStream(b"coins"))
    monkeypatch.setattr(SecretStream, "add_noise_by_name", lambda *_: None)
    # A unit's gradient is 1 at its own weight alone, so each step shows who took part.
    data = DataLoader([*torch.eye(30)], batch_size=9, sampler=NeverUsed())
    model, settings = nn.Linear(30, 1, bias=False), PRIVACY | {"population": 30, "clip_norm": 1}
    steps, _ = weight_steps(train, model, lambda m, x: m(x), data, steps=200, **settings)

    joined = (steps * 9).round()
    assert set(joined.flatten().tolist()) == {0, 1}
    assert stats.binomtest(int(joined.sum()), joined.numel(), 0.3).pvalue > 1e-3
    assert joined.sum(1).var() == pytest.approx(30 * 0.3 * 0.7, rel=0.3)  # of a batch's size
    assert joined.sum(0).var() > 0.4 * 200 * 0.3 * 0.7  # which shuffling would make about zero
    assert (joined.T.corrcoef() - torch.eye(30)).abs().max() < 0.3


KILLED = """
import os, signal, sys, dplib
from tests.fitting.ways import *
steps = []
def after_step():
    steps.append(1)
    if len(steps) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
options = {"checkpoint": sys.argv[2]} if sys.argv[1] == "fit" else {}
WAYS[sys.argv[1]](
    network(), masked, sequences(20), after_step=after_step, collate_fn=pad_to_longest,
    population=20, steps=8, batch_size=5, epsilon=1, delta=1e-6,
    account=dplib.Account("killed", epsilon=10, delta=1e-4), **options,
)
"""


@pytest.mark.parametrize(("way", "steps_again", "runs"), [("fit", 5, 1), ("loop", 8, 2)])
def test_a_kill_loses_no_charge_and_only_a_checkpoint_goes_on_under_it(
    way, steps_again, runs, tmp_path, user_home
):
    command = [sys.executable, "-c", KILLED, way, tmp_path / "checkpoint"]
    killed = subprocess.run(command, cwd=Path(__file__).parents[2], check=False)
    account, steps = dplib.Account("killed", epsilon=10, delta=1e-4), []
    assert killed.returncode == -signal.SIGKILL
    assert (account.spent().runs, account.spent().epsilon) == (1, pytest.approx(1, abs=0.02))

    settings = {"population": 20, "steps": 8, "batch_size": 5, "epsilon": 1, "delta": 1e-6}
    settings |= {"collate_fn": pad_to_longest, "account": account}
    settings |= {"checkpoint": tmp_path / "checkpoint"} if way == "fit" else {}
    release = WAYS[way](
        network(1), masked, sequences(20), None, lambda: steps.append(1), **settings
    )
    assert (len(steps), account.spent().runs) == (steps_again, runs)
    assert release.statement.spent_before.runs == runs - 1
    release.save(tmp_path / "release")
    verify(tmp_path / "release")
