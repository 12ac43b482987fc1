import multiprocessing
import re
import sqlite3
from contextlib import closing
from dataclasses import replace

import dp_accounting
import pytest

from dplib.errors import InputError
from dplib.ledger.budget import BudgetError, Cost, Limit
from dplib.privacy.ledger import Account, LeaseError, Ledger, Request
from dplib.ledger.server import LedgerServer
from dplib.privacy.statement import Gaussian
from tests.postgres import new_database

STEPS = Gaussian(sample_rate=0.05, noise_multiplier=2.0, steps=100, clip_norm=1.0)
COST = Cost((STEPS,), 2.0, 1e-6)


def homes(*marks, epsilon=10, delta=1e-5, order=None):
    marks = frozenset(marks or ["name:homes"])
    return Account(marks, marks - {"week:1"}, Limit(epsilon, delta, order))


def public(*marks):
    return replace(homes(*marks), limit=None)


def reserve(ledger, account, fingerprint="f", cost=COST, resume=False, trial=False, sources=()):
    request = Request("main", fingerprint, cost, sources=frozenset(sources))
    if trial:
        return ledger.rehearse(account, [request], lambda _: resume)
    return ledger.reserve(account, request, lambda _: resume)


@pytest.fixture(params=["file", "server"])
def ledger(request, tmp_path):
    if request.param == "file":
        yield Ledger(tmp_path / "state" / "ledger.db")
    else:
        with new_database() as url:
            yield Ledger(LedgerServer(url))


only_file = pytest.mark.parametrize("ledger", ["file"], indirect=True)


def test_twenty_processes_race_for_a_budget_that_fits_five(ledger):
    context = multiprocessing.get_context("fork")
    start = context.Barrier(20)

    def race(number):
        start.wait()
        try:
            reserve(ledger, homes(), fingerprint=str(number))
        except BudgetError:
            raise SystemExit(3) from None

    racers = [context.Process(target=race, args=(number,)) for number in range(20)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert sorted(racer.exitcode for racer in racers) == [0] * 5 + [3] * 15
    spend = ledger.balance(homes()).spend
    assert (spend.epsilon, spend.delta, spend.runs) == (10, 5e-6, 5)


def test_a_refusal_says_what_is_left_and_what_would_fit(ledger):
    account = homes(epsilon=3.3)
    reserve(ledger, account)
    fits = r"Left: epsilon 1\.3 and delta 9e-06.*privacy: \{epsilon: 1\.3, delta: 1e-06\}"
    with pytest.raises(BudgetError, match=fits):
        reserve(ledger, account)
    reserve(ledger, account, cost=Cost((STEPS,), 1.3, 1e-6))
    assert ledger.balance(account).spend.epsilon == 3.3


def test_delta_runs_out_too(ledger):
    reserve(ledger, homes(delta=1.5e-6))
    with pytest.raises(BudgetError):
        reserve(ledger, homes(delta=1.5e-6))


def test_a_trial_refuses_alike_and_leaves_no_trace(ledger, tmp_path):
    reserve(ledger, homes(), trial=True)
    with pytest.raises(BudgetError):
        reserve(ledger, homes(epsilon=1), trial=True)
    assert not ledger.charges()
    assert not [*tmp_path.iterdir()]


def test_data_sets_that_share_a_mark_share_what_was_spent(ledger):
    reserve(ledger, homes("name:a", "file:1"))
    reserve(ledger, homes("name:b", "file:2"))
    spent = lambda *marks: ledger.balance(homes(*marks)).spend.epsilon  # noqa: E731
    assert [spent("name:new", "file:1"), spent("name:a", "file:3"), spent("name:new")] == [2, 2, 0]
    reserve(ledger, homes("name:both", "file:1", "file:2"))
    assert spent("name:a") == spent("name:b") == 6


def test_shared_readings_limit_the_budget_and_are_never_published(ledger):
    reserve(ledger, homes("name:a", "file:1", "week:1"))
    renamed = reserve(ledger, homes("name:b", "file:1"))
    overlapping = reserve(ledger, homes("name:c", "week:1"))
    assert ledger.balance(homes("name:c")).spend.epsilon == 6
    assert [ledger.spent_before(each, homes()).epsilon for each in (renamed, overlapping)] == [2, 0]


def test_accounts_joined_under_different_rules_add_their_costs(ledger):
    reserve(ledger, homes("name:a", order=8))
    reserve(ledger, homes("name:b"))
    with pytest.raises(InputError, match="remove `renyi_order`"):
        reserve(ledger, homes("name:a", "name:b", order=8))
    assert ledger.balance(homes("name:a", "name:b")).spend.epsilon == 4


def test_a_training_is_refused_if_its_metrics_would_not_fit_after_it(ledger):
    with pytest.raises(BudgetError, match=r"metrics_epsilon of up to 0\.5"):
        ledger.reserve(homes(epsilon=2.5), Request("main", "f", COST, 1.0), lambda _: False)
    assert not ledger.balance(homes()).charges


def test_raising_a_budget_is_allowed_and_recorded(ledger):
    reserve(ledger, homes(epsilon=2))
    reserve(ledger, homes(epsilon=4))
    assert [limit.epsilon for _, limit in ledger.balance(homes(epsilon=4)).budgets] == [2, 4]


def test_runs_made_while_the_data_was_called_public_still_count(ledger):
    public = Account(homes().marks, homes().declared, None)
    for _ in range(5):
        reserve(ledger, public)
    with pytest.raises(BudgetError):
        reserve(ledger, homes())


def test_a_run_without_privacy_is_listed_and_never_refused(ledger):
    reserve(ledger, homes(epsilon=2))
    reserve(ledger, homes(epsilon=1), cost=Cost())
    spend = ledger.balance(homes()).spend
    assert (spend.epsilon, spend.runs, spend.non_private_runs) == (2, 1, 1)


def test_a_renyi_filter_admits_what_an_independent_accountant_does(ledger):
    account, cost = homes(epsilon=5, order=6), Cost.of_training([STEPS], 1e-6)
    reference = dp_accounting.rdp.RdpAccountant([6])
    step = dp_accounting.PoissonSampledDpEvent(0.05, dp_accounting.GaussianDpEvent(2.0))
    while reference.compose(step, 100).get_epsilon(1e-5) <= 5:
        reserve(ledger, account, cost=cost)
        spend = ledger.balance(account).spend
        assert spend.epsilon == pytest.approx(reference.get_epsilon(1e-5), rel=2e-4)
    with pytest.raises(BudgetError, match=r"up to \d+ steps would fit"):
        reserve(ledger, account, cost=cost)
    assert spend.runs > 3 * 5 / cost.epsilon  # far more than adding epsilons would allow


@pytest.mark.parametrize(("first", "then"), [(None, 8), (8, None), (8, 16)])
def test_the_rule_of_a_budget_is_fixed_when_it_is_created(ledger, first, then):
    reserve(ledger, homes(order=first))
    with pytest.raises(InputError, match="fixed by its first charge"):
        reserve(ledger, homes(order=then))


def test_a_reservation_is_continued_free_and_only_by_its_latest_holder(ledger):
    account = homes(epsilon=2)
    survivor = reserve(ledger, account)
    replacement = reserve(ledger, account, resume=True)
    assert survivor.id == replacement.id
    with pytest.raises(LeaseError):
        ledger.save(survivor, "checkpoint", weights="one model")
    ledger.save(replacement, "checkpoint", weights="another")
    for weights in (None, "a third"):
        with pytest.raises(LeaseError):
            ledger.save(reserve(ledger, account, resume=True), "later", weights)
    assert ledger.find(survivor.id).result == "another"
    with pytest.raises(BudgetError):
        reserve(ledger, account, fingerprint="other settings", resume=True)


def test_metrics_are_noised_and_charged_once_for_a_model(ledger):
    training, draws = reserve(ledger, homes()), iter([1, 2])
    for epsilon in (0.5, 0.5, 0.7):
        assert ledger.publish(homes(), training, epsilon, lambda: next(draws)).result == "1"
    assert ledger.balance(homes()).spend.epsilon == 2.5
    with pytest.raises(BudgetError, match=r"metrics_epsilon of up to 5\.5"):
        ledger.publish(homes(), reserve(ledger, homes()), 6, lambda: next(draws))


@only_file
def test_a_damaged_or_newer_ledger_is_an_error_and_not_a_fresh_budget(ledger):
    reserve(ledger, homes())
    with sqlite3.connect(ledger.path) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="newer dplib"):
        reserve(ledger, homes())
    ledger.path.write_bytes(b"not a database" * 100)
    with pytest.raises(InputError, match="backup"):
        reserve(ledger, homes())


@only_file
def test_a_ledger_of_the_first_format_keeps_its_charges(ledger):
    charge = reserve(ledger, homes())
    with closing(sqlite3.connect(ledger.path)) as database:
        database.executescript(
            "DROP TABLE sources; ALTER TABLE charges DROP per_record; PRAGMA user_version = 1;"
            "ALTER TABLE charges RENAME mechanisms TO mechanism;"
            "UPDATE charges SET mechanism = json_extract(mechanism, '$[0]')"
        )
    assert ledger.find(charge.id) == replace(charge, per_record=None)
    reserve(ledger, replace(homes(), per_record=True), "another")
    assert ledger.balance(homes()).spend.epsilon == 4


def test_a_paid_training_on_records_can_still_publish_after_one_on_whole_units(ledger):
    by_record = replace(homes(), per_record=True)
    training = reserve(ledger, by_record)
    reserve(ledger, homes(), "by unit")
    assert ledger.publish(by_record, training, 0.5, dict).cost.epsilon == 0.5
    with pytest.raises(BudgetError, match="whole units"):
        reserve(ledger, by_record, "again")


@pytest.mark.parametrize("through", ["training", "public records"])
@pytest.mark.parametrize("now_trained_on", ["name:x", "name:z"])
def test_no_chain_of_starts_hides_data_that_has_become_private(ledger, through, now_trained_on):
    if through == "training":
        first = reserve(ledger, public("name:x"))
    else:
        first = reserve(ledger, public("name:w"), sources=["name:x"])
    middle = reserve(ledger, public("name:y"), sources=[first.id])
    last = reserve(ledger, homes("name:z"), sources=[middle.id])
    ledger.check_sources(last)

    ledger.declare(homes("name:x"))
    with pytest.raises(InputError, match="now has a budget"):
        ledger.check_sources(last)
    before = ledger.balance(homes(now_trained_on))
    with pytest.raises(InputError, match="now has a budget"):
        reserve(ledger, homes(now_trained_on), "again", sources=[middle.id])
    assert ledger.balance(homes(now_trained_on)) == before


def test_a_private_model_may_be_built_on_for_other_people_only(ledger):
    first = reserve(ledger, homes("name:x"))
    other = reserve(ledger, homes("name:y"), sources=[first.id])
    for start in (first, other):
        with pytest.raises(InputError, match="missing from its epsilon"):
            reserve(ledger, homes("name:x"), "again", sources=[start.id])


def test_the_steps_that_would_fit_leave_room_for_paid_statistics(ledger):
    census = Gaussian(sample_rate=1, noise_multiplier=6, steps=1, clip_norm=1, statistic="mean")
    account = homes(epsilon=2.6, order=8)

    def try_steps(steps):
        mechanisms = [census, STEPS.model_copy(update={"steps": steps})]
        reserve(ledger, account, cost=Cost.of_training(mechanisms, 1e-6), trial=True)

    with pytest.raises(BudgetError, match="noise_multiplier 2,") as refusal:
        try_steps(1000)
    fitting = int(re.search(r"up to (\d+) steps", str(refusal.value))[1])
    try_steps(fitting)
    with pytest.raises(BudgetError):
        try_steps(fitting + 1)
