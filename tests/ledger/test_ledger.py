import multiprocessing
import sqlite3
from dataclasses import replace
from hashlib import sha256

import dp_accounting
import pytest

from dplib.errors import InputError
from dplib.ledger.budget import BudgetError, Cost
from dplib.ledger.file import LedgerFile
from dplib.ledger.ledger import LeaseError, Ledger
from dplib.ledger.server import LedgerServer
from dplib.ledger.transfer import move_accounts
from tests.ledger.charges import COST, STEPS, homes, public, reserve
from tests.support.postgres import new_database


@pytest.fixture(params=["file", "server"])
def ledger(request, tmp_path):
    if request.param == "file":
        yield Ledger(LedgerFile(tmp_path / "state" / "ledger.db"))
    else:
        with new_database() as url:
            yield Ledger(LedgerServer(url))


def close(ledger, charge, weights="weights", state=b"state"):
    digest = sha256(state).hexdigest()
    ledger.store.write_checkpoint(charge.id, digest, state)
    ledger.save(charge, digest, weights)


NOISY = Cost.of_training([STEPS.model_copy(update={"noise_multiplier": 2.0})], 1e-6)
only_file = pytest.mark.parametrize("ledger", ["file"], indirect=True)


def test_twenty_processes_race_for_a_budget_that_fits_five(ledger):
    context = multiprocessing.get_context("fork")
    start = context.Barrier(20)

    def race(number):
        start.wait()
        try:
            reserve(ledger, homes(), key=str(number))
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
    reserve(scratch := ledger.dry_run(), homes(epsilon=3))
    with pytest.raises(BudgetError):
        reserve(scratch, homes(epsilon=3))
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
    assert [
        ledger.spent_before(each, homes(), None).epsilon for each in (renamed, overlapping)
    ] == [2, 0]


def test_accounts_that_are_joined_keep_each_rule_and_the_tighter_budget(ledger):
    reserve(ledger, homes("name:a", epsilon=5), cost=NOISY)
    reserve(ledger, homes("name:b"), cost=NOISY)
    alone = ledger.balance(homes("name:a")).left([NOISY]).runs
    reserve(ledger, homes("name:c", epsilon=10), cost=replace(COST, delta=4.5e-6))  # which adds
    both = ledger.balance(homes("name:a", "name:b"))
    assert both.limit.epsilon == 5
    assert 0 < both.left([NOISY]).runs < alone - 1  # b's order does not suit so small a budget
    with pytest.raises(BudgetError):
        reserve(ledger, homes("name:a", "name:c"), cost=replace(NOISY, epsilon=2.5))


def test_a_training_is_refused_if_its_metrics_would_not_fit_after_it(ledger):
    with pytest.raises(BudgetError, match=r"metrics_epsilon of up to 0\.5"):
        reserve(ledger, homes(epsilon=2.5), metrics_epsilon=1.0)
    assert not ledger.balance(homes()).charges


def test_a_budget_that_was_drawn_on_binds_until_a_command_raises_it(ledger):
    ledger.declare(homes(epsilon=1))
    reserve(ledger, homes(epsilon=2))
    with pytest.raises(BudgetError, match="binds until `dplib raise-budget homes`"):
        reserve(ledger, homes(epsilon=4))
    with pytest.raises(BudgetError, match="declared public"):
        reserve(ledger, public())
    ledger.raise_budget(homes(epsilon=6))
    reserve(ledger, homes(epsilon=6))
    ledger.declare(homes(epsilon=5))
    balance = ledger.balance(homes(epsilon=6))
    assert [budget.epsilon for _, budget in balance.budgets] == [1, 2, 6, 5]
    ledger.raise_budget(public())
    reserve(ledger, public())


def test_an_account_that_adds_keeps_its_rule_until_it_is_converted(ledger):
    reserve(
        ledger, homes(), cost=replace(COST, epsilon=0.5, delta=4.5e-6, mechanisms=NOISY.mechanisms)
    )
    with ledger.store.transaction() as database:
        database.execute("UPDATE rules SET kind = 'adding'")
    before = ledger.balance(homes())
    assert ledger.convert(homes())
    after = ledger.balance(homes())
    assert (before.left([NOISY]).runs, before.is_converted) == (5, False)
    assert (after.left([NOISY]).runs > 20, after.is_converted) == (True, True)
    assert not ledger.convert(homes())


def test_runs_made_while_the_data_was_called_public_still_count(ledger):
    for _ in range(5):
        reserve(ledger, public())
    with pytest.raises(BudgetError):
        reserve(ledger, homes())


def test_a_run_without_privacy_is_listed_and_never_refused(ledger):
    reserve(ledger, homes(epsilon=2))
    reserve(ledger, homes(epsilon=1), cost=Cost())
    spend = ledger.balance(homes()).spend
    assert (spend.epsilon, spend.runs, spend.non_private_runs) == (2, 1, 1)


def test_a_renyi_filter_admits_what_an_independent_accountant_does(ledger):
    account, cost = homes(epsilon=5, order=6), NOISY
    reference = dp_accounting.rdp.RdpAccountant([6])
    step = dp_accounting.PoissonSampledDpEvent(0.05, dp_accounting.GaussianDpEvent(2.0))
    while reference.compose(step, 100).get_epsilon(1e-5) <= 5:
        reserve(ledger, account, cost=cost)
        spend = ledger.balance(account).spend
        assert spend.epsilon == pytest.approx(reference.get_epsilon(1e-5), rel=2e-4)
    with pytest.raises(BudgetError, match="would fit"):
        reserve(ledger, account, cost=cost)
    assert spend.runs > 3 * 5 / cost.epsilon  # far more than adding epsilons would allow


@pytest.mark.parametrize(("first", "then"), [(None, 8), (8, 16)])
def test_the_rule_of_a_budget_is_fixed_when_it_is_created(ledger, first, then):
    reserve(ledger, homes(order=first), cost=NOISY)
    with pytest.raises(InputError, match="fixed by its first charge"):
        reserve(ledger, homes(order=then))


def test_a_reservation_is_continued_free_and_only_by_its_latest_holder(ledger):
    account = homes(epsilon=2)
    survivor = reserve(ledger, account, "same")
    replacement = reserve(ledger, account, "same")
    assert survivor.id == replacement.id
    with pytest.raises(LeaseError):
        close(ledger, survivor, "one model")
    close(ledger, replacement, "another")
    for weights in (None, "a third"):
        with pytest.raises(LeaseError):
            ledger.save(reserve(ledger, account, "same"), "later", weights)
    assert ledger.find(survivor.id).result == "another"
    with pytest.raises(BudgetError):
        reserve(ledger, account, "other settings")


@pytest.mark.parametrize("change", ["none", "checkpoint", "initial model"])
def test_an_open_reservation_starts_again_free_if_it_cannot_be_continued(ledger, change):
    first = reserve(ledger, homes(epsilon=2), "same")
    close(ledger, first, weights=None)
    if change == "checkpoint":
        ledger.store.remove_checkpoints(first.id)
    again = reserve(ledger, homes(), "same", fingerprint="g" if change == "initial model" else "f")
    assert (again.id, again.checkpoint is not None) == (first.id, change == "none")


def test_a_closed_reservation_never_gives_a_second_model_or_pays_again_unasked(ledger):
    close(ledger, first := reserve(ledger, homes(), "same"))
    ledger.store.remove_checkpoints(first.id)
    with pytest.raises(InputError, match="dplib retrain main"):
        reserve(ledger, homes(), "same")
    second = reserve(ledger, homes(), "same", replaces=[first.id])
    assert reserve(ledger, homes(), "same", replaces=[first.id]).id == second.id != first.id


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
    with sqlite3.connect(ledger.store.path) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="newer dplib"):
        reserve(ledger, homes())
    ledger.store.path.write_bytes(b"not a database" * 100)
    with pytest.raises(InputError, match="backup"):
        reserve(ledger, homes())


@pytest.mark.parametrize(("first", "then"), [("meter", "customer"), ("", "meter"), ("meter", "")])
def test_a_run_on_another_unit_waits_for_word_that_they_are_the_same(ledger, first, then):
    training = reserve(ledger, homes(unit=first))
    reserve(ledger, homes(unit=f" {first.upper()}".rstrip()))  # as the readers take a column's name
    with pytest.raises(BudgetError, match="dplib relate-units homes --same"):
        reserve(ledger, homes(unit=then))
    with pytest.raises(BudgetError, match="relate-units"):
        ledger.publish(homes(unit=then), training, 0.5, dict)
    ledger.relate_units(homes(unit=then), same=True)
    last = [reserve(ledger, homes(unit=unit)) for unit in (then, first)][-1]
    assert ledger.spent_before(last, homes(unit=first), None).per_record_runs == 0


def test_once_a_coarser_unit_has_the_budget_the_finer_has_no_price_and_its_runs_are_flagged(ledger):
    by_meter = reserve(ledger, homes(unit="meter"))
    ledger.relate_units(homes(unit="customer"), same=False)
    last = reserve(ledger, homes(unit="customer"))
    assert ledger.spent_before(last, homes(unit="customer"), None).per_record_runs == 1
    for attempt in (
        lambda: reserve(ledger, homes(unit="meter")),
        lambda: ledger.publish(homes(unit="meter"), by_meter, 0.5, dict),
        lambda: ledger.relate_units(homes(unit="meter"), same=True),
    ):
        with pytest.raises(BudgetError, match="no finite price"):
            attempt()


def test_joined_accounts_of_two_units_admit_neither(ledger):
    reserve(ledger, homes("name:a", unit="meter"))
    reserve(ledger, homes("name:b", unit="customer"))
    for unit in ("meter", "customer"):
        with pytest.raises(BudgetError, match="relate-units"):
            reserve(ledger, homes("name:a", "name:b", unit=unit))


def test_moved_accounts_join_those_of_the_same_data_and_take_no_more_where_they_were(
    ledger, tmp_path
):
    source = Ledger(LedgerFile(tmp_path / "source" / "ledger.db"))
    mine, other = homes("name:a@mine", "week:1", epsilon=7), homes("name:a@other")
    unfinished, finished = reserve(source, mine, "open"), reserve(source, mine)
    close(source, unfinished, weights=None)
    source.store.write_model(finished.id, b"model")
    reserve(source, other)
    reserve(ledger, theirs := homes("name:b@theirs", "week:1"))

    for _ in range(2):  # as after a move that was cut short
        assert move_accounts(source, ledger, "mine", []) == 2
    assert (ledger.balance(theirs).spend.epsilon, ledger.balance(theirs).limit.epsilon) == (6, 7)
    assert reserve(ledger, mine, "open").checkpoint == source.find(unfinished.id).checkpoint
    assert ledger.store.read_model(finished.id) == b"model"
    with pytest.raises(InputError, match="was moved to"):
        reserve(source, homes("name:second-init", "week:1"))
    with pytest.raises(InputError, match="was moved from"):
        move_accounts(source, Ledger(LedgerFile(tmp_path / "third.db")), "mine", [])
    with pytest.raises(LeaseError):  # a training that was under way
        close(source, unfinished)
    ledger.raise_budget(more := homes("name:a@mine", epsilon=20))
    move_accounts(source, ledger, "mine", [])  # as an older copy of the workspace does
    assert ledger.balance(more).limit.epsilon == 20
    assert reserve(source, other)
    assert not ledger.balance(other).charges


def test_a_move_that_is_refused_closes_nothing(ledger, tmp_path):
    own, new = (Ledger(LedgerFile(tmp_path / f"{name}.db")) for name in ("own", "new"))
    reserve(own, mine := homes("name:a@mine", "week:1"))
    reserve(ledger, homes("name:a@team", "week:1"))
    move_accounts(ledger, new, "team", [])
    with pytest.raises(InputError, match=r"new\.db"):
        move_accounts(own, ledger, "mine", [])
    move_accounts(own, new, "mine", [])
    assert new.balance(mine).spend.runs == 2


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
        reserve(ledger, homes(now_trained_on), sources=[middle.id])
    assert ledger.balance(homes(now_trained_on)) == before


def test_a_private_model_may_be_built_on_for_other_people_only(ledger):
    first = reserve(ledger, homes("name:x"))
    other = reserve(ledger, homes("name:y"), sources=[first.id])
    for start in (first, other):
        with pytest.raises(InputError, match="missing from its epsilon"):
            reserve(ledger, homes("name:x"), sources=[start.id])
