"""Every sum that any rule noises, central or federated, is within what the statement prices."""

import math
from itertools import groupby
from typing import NamedTuple

import pytest
import torch
from dp_accounting import (
    ComposedDpEvent,
    GaussianDpEvent,
    PoissonSampledDpEvent,
    SelfComposedDpEvent,
)
from dp_accounting.pld import PLDAccountant

from dplib.privacy.mechanism import GaussianSum, SampledGaussian
from dplib.privacy.statement import total_epsilon
from tests.training.clients import RULES, WIDTH, rows_of, trainer_of, weights_of

CLIENTS = {
    "central": None,
    "one step": {"local_learning_rate": 0.3},
    "a step so long that its noise limits the vote": {"local_learning_rate": 300},
    "two epochs": {"local_epochs": 2, "local_batch_size": 2, "local_learning_rate": 0.05},
}


class Noised(NamedTuple):
    noise: GaussianSum
    exact: torch.Tensor
    output: dict


def flat(tensors):
    return torch.cat([each.flatten() for each in tensors.values()]).clone()


def tape(trainer, frozen=None):
    """For each step, all that it noised. Given an earlier tape, the outputs are that one's."""
    steps, privatize = [[] for _ in range(trainer.mechanism.steps)], GaussianSum.privatize

    def listen(noise, sums, stream):
        step, exact = trainer.steps_taken - 1, flat(sums)
        output = frozen[step][len(steps[step])].output if frozen else privatize(noise, sums, stream)
        steps[step].append(Noised(noise, exact, output))
        return {name: each.clone() for name, each in output.items()}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GaussianSum, "privatize", listen)
        trainer.run()
    return steps


def stated_multipliers(trainer):
    entries = trainer.mechanism.entries
    return [entry.noise_multiplier for entry in entries for _ in range(entry.steps)]


@pytest.mark.parametrize("size", [30, 1e150, math.nan])
@pytest.mark.parametrize("federated", CLIENTS.values(), ids=CLIENTS)
@pytest.mark.parametrize("rule", RULES)
def test_one_huge_client_moves_a_round_by_at_most_what_is_stated(rule, federated, size):
    data, units = rows_of(6)
    huge = {"x": size * torch.ones(7, WIDTH).double(), "y": -size * torch.ones(7).double()}
    neighbour = {key: torch.cat([huge[key], data[key]]) for key in data}
    settings = {"population": 6, "batch_size": 6, "steps": 4, "federated": federated}
    settings |= {"privacy": {"noise_multiplier": 0.5}, "clip_norm": "auto", "threshold": rule}
    without = trainer_of(data, units, **settings)
    with_one = trainer_of(neighbour, torch.cat([torch.full((7,), -1), units]), **settings)
    first = tape(without)
    second = tape(with_one, frozen=first)

    used = []  # of each step's privacy: the move in deviations of the noise, times z
    for z, ours, theirs in zip(stated_multipliers(without), first, second, strict=True):
        assert [each.noise for each in ours] == [each.noise for each in theirs]
        pairs = zip(ours, theirs, strict=True)
        moves = [(a.exact - b.exact).norm() / a.noise.noise_std for a, b in pairs]
        used.append(z * math.hypot(*moves))
    assert max(used) <= 1 + 1e-9
    if size == 30:
        assert min(used) > 0.99
    # Nothing but the noised sums reaches the weights or the threshold.
    assert torch.equal(weights_of(without.model), weights_of(with_one.model))
    assert without.threshold.record() == with_one.threshold.record()


@pytest.mark.parametrize("rule", RULES)
def test_empty_batches_are_noised_and_epsilon_is_that_of_dp_accounting(rule):
    privacy = {"noise_multiplier": 1.5}
    settings = {"population": 1000, "batch_size": 50, "steps": 150, "federated": {}}
    data, units = rows_of(1)
    trainer = trainer_of(data, units, privacy=privacy, threshold=rule, **settings)
    steps = tape(trainer)
    assert len(steps) == 151 + (rule == "dp_clac")
    assert sum(not step[0].exact.any() for step in steps) > 120

    standard = {}  # for each kind of sum, its noise over the deviation that it is said to have
    for each in (each for step in steps for each in step):
        noise = (flat(each.output) * 50 - each.exact) / each.noise.noise_std
        standard.setdefault(next(iter(each.output)), []).append(noise)
    assert len(standard) == 2 + (rule in ("dp_clac", "quantile"))
    for pieces in standard.values():
        noise = torch.cat(pieces)
        assert abs(noise.square().mean().sqrt() - 1) < 3.5 / math.sqrt(2 * len(noise))
    everything = torch.cat([piece for pieces in standard.values() for piece in pieces])
    assert len(everything.unique()) == len(everything)

    # From what ran: the sums of one batch are one mechanism.
    ran = [sum((e.noise.bound / e.noise.noise_std) ** 2 for e in step) ** -0.5 for step in steps]
    events = [
        SelfComposedDpEvent(PoissonSampledDpEvent(0.05, GaussianDpEvent(z)), len([*run]))
        for z, run in groupby(round(z, 9) for z in ran)
    ]
    accountant = PLDAccountant(value_discretization_interval=1e-3)
    independent = accountant.compose(ComposedDpEvent(events)).get_epsilon(1e-5)
    assert 0 <= total_epsilon(trainer.mechanism.entries, 1e-5).epsilon - independent < 0.02
    if rule == "dynamic":
        assert ran[-1] / ran[0] == pytest.approx(0.8, abs=0.03)


def test_the_shares_of_a_step_are_those_of_the_papers():
    def multipliers(rule, batch_size):
        settings = {"population": 1000, "batch_size": batch_size, "steps": 1, "threshold": rule}
        trainer = trainer_of(*rows_of(2), privacy={"noise_multiplier": 2}, **settings)
        return [each.noise.noise_multiplier for each in tape(trainer)[-1]]

    assert multipliers("dp_clac", 100) == pytest.approx([2 * 1.5**0.5, 2 * 3**0.5])
    shared = multipliers({"rule": "dp_clac", "loss_share": 0.1}, 100)
    assert shared == pytest.approx([2 / 0.9**0.5, 2 / 0.1**0.5])
    for batch_size, count_std in ((100, 5), (10, 2)):
        update = (2**-2 - (2 * count_std) ** -2) ** -0.5
        assert multipliers("quantile", batch_size) == pytest.approx([update, 2 * count_std])


def test_falling_noise_is_calibrated_with_its_histogram():
    settings = {"population": 100, "batch_size": 100, "steps": 20, "federated": {}}
    trainer = trainer_of(*rows_of(2), privacy={"epsilon": 4}, threshold="dynamic", **settings)
    assert len(stated_multipliers(trainer)) == 21
    assert 3.98 < total_epsilon(trainer.mechanism.entries, 1e-5).epsilon <= 4


@pytest.mark.parametrize("bound", [0, math.inf, math.nan])
@pytest.mark.parametrize("share", [-0.5, 0, 1, math.nan])
def test_a_sum_without_a_bound_or_a_share_is_never_noised(bound, share):
    mechanism = SampledGaussian(
        sample_rate=0.1, expected_batch_size=1, steps=1, clip_norm=None, noise_multiplier=1
    )
    with pytest.raises(ValueError, match="above 0"):
        mechanism.sum_at(0, bound)
    for second in ((bound, 0.5), (1, share)):
        with pytest.raises(ValueError, match="above 0"):
            mechanism.sum_at(0, 1).split(*second)
    with pytest.raises(RuntimeError, match="does not account"):
        mechanism.sum_at(1, 1)
