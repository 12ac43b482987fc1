"""Each side of a split has the whole budget, and no single unit ever pays more than that."""

import random
from contextlib import suppress
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from dp_accounting import GaussianDpEvent
from dp_accounting.pld import PLDAccountant

from dplib.ledger.accounts import Account
from dplib.ledger.budget import Budget, BudgetError, Cost
from dplib.ledger.charges import Request
from dplib.ledger.file import LedgerFile
from dplib.ledger.ledger import Ledger
from dplib.privacy.checks import HeldOutSums
from dplib.privacy.statement import Gaussian, Statement

NAMES = frozenset({"name:homes"})
HOMES = Account("homes", NAMES, NAMES, Budget(10, 1e-5), "home", split="first")
STEPS = Gaussian(sample_rate=1, noise_multiplier=1.55, steps=1, clip_norm=1)
TRAINING, CHECK = Cost.of_training([STEPS], 1e-6), Cost.of_check("gates", 1.55, 1e-6)


@pytest.fixture
def ledger(tmp_path):
    return Ledger(LedgerFile(tmp_path / "ledger.db")).dry_run()


def pay(ledger, account, cost, times=1):
    """How many of these were admitted."""
    before = len(ledger.charges())
    with suppress(BudgetError):
        for number in map(str, range(before, before + times)):
            if cost.kind == "check":
                ledger.draw_once(account, "main", number, cost, dict)
            else:
                ledger.reserve(account, Request("main", frozenset({number}), number, cost))
    return len(ledger.charges()) - before


def test_each_side_has_the_whole_budget(ledger):
    assert (pay(ledger, HOMES, TRAINING, 9), pay(ledger, HOMES, CHECK, 9)) == (8, 8)


@pytest.mark.parametrize("split", ["second", None])
def test_under_another_split_or_none_a_unit_may_have_been_on_either_side(ledger, split):
    pay(ledger, HOMES, TRAINING, 3), pay(ledger, HOMES, CHECK, 5)
    assert pay(ledger, replace(HOMES, split=split), TRAINING, 9) == 3


@pytest.mark.parametrize("seed", range(3))
def test_no_unit_of_a_random_history_pays_more_than_the_budget(ledger, seed):
    draw, splits = random.Random(seed), ["a", "b", "c"]
    paid = [
        (split, cost is CHECK)
        for split, cost in draw.choices([*product([*splits, None], [TRAINING, CHECK])], k=40)
        if pay(ledger, replace(HOMES, split=split), cost)
    ]
    units = (dict(zip(splits, each, strict=True)) for each in product([False, True], repeat=3))
    most = max(sum(unit.get(split, side) == side for split, side in paid) for unit in units)
    assert most < len(paid)
    assert PLDAccountant().compose(GaussianDpEvent(1.55), most).get_epsilon(1e-5) <= 10


def test_an_unfinished_training_does_not_begin_again_on_units_that_have_not_paid(ledger):
    request = Request("main", frozenset({"key"}), "data", TRAINING)
    first = ledger.reserve(HOMES, request).id
    assert ledger.reserve(HOMES, replace(request, fingerprint="newer")).id == first
    other = replace(HOMES, split="second")
    assert ledger.reserve(other, replace(request, fingerprint="resplit")).id != first


def test_a_statement_gives_the_epsilon_of_the_side_that_paid_more():
    def stated(checks):
        return Statement.of([STEPS], 1e-6, unit="home", decisions=CHECK.mechanisms * checks).epsilon

    twice = PLDAccountant().compose(GaussianDpEvent(1.55), 2).get_epsilon(1e-6)
    assert stated(0) == stated(1) < stated(2) == pytest.approx(twice, rel=1e-3)


@pytest.mark.parametrize("extreme", [np.inf, -1e9, np.nan])
def test_one_extreme_unit_moves_a_check_by_its_bound_at_most(extreme):
    exact, usual = HeldOutSums(0), np.full(99, 0.25)
    more = np.append(usual, extreme)
    assert abs(exact.total(more, 0.7) - exact.total(usual, 0.7)) <= 0.7 + 1e-9
    assert exact.means({"a": more, "b": more}) == pytest.approx({"a": 0.25, "b": 0.25}, abs=0.0076)


def test_a_check_has_the_noise_that_it_is_charged_for():
    sums, middle = HeldOutSums(3), np.full(1000, 0.5)
    assert np.std([sums.total(middle, 0.7) for _ in range(600)]) == pytest.approx(2.1, rel=0.2)
    # The count and two figures, each within a half of zero.
    means = [sums.means({"a": middle, "b": middle})["a"] for _ in range(600)]
    assert 1000 * np.std(means) == pytest.approx(3 * 0.75**0.5, rel=0.2)


SCORES = STEPS.model_copy(update={"noise_multiplier": 1.7, "statistic": "held-out: search"})
SEARCH = Cost.of_training([STEPS.model_copy(update={"noise_multiplier": 4}), SCORES], 1e-6)


def test_a_search_is_refused_whole_if_the_held_out_units_cannot_pay_for_its_scores(ledger):
    pay(ledger, HOMES, CHECK, 9)
    with pytest.raises(BudgetError, match="remove `search`"):
        ledger.reserve(HOMES, Request("main", frozenset({"search"}), "search", SEARCH))
    assert {charge.cost.kind for charge in ledger.charges()} == {"check"}
    assert pay(ledger, HOMES, TRAINING) == 1


def test_the_scores_of_a_search_count_beside_the_later_decisions():
    decisions = [*CHECK.mechanisms]
    statement = Statement.of(SEARCH.mechanisms, 1e-6, unit="home", decisions=decisions)
    held_out = PLDAccountant().compose(GaussianDpEvent((1.7**-2 + 1.55**-2) ** -0.5))
    assert statement.epsilon == pytest.approx(held_out.get_epsilon(1e-6), rel=1e-3)
