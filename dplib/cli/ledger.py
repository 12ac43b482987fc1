"""Commands that show a budget, or change what binds it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from dplib.cli.output import AsJson, show
from dplib.errors import InputError

if TYPE_CHECKING:
    from dplib.ledger.accounts import Account
    from dplib.ledger.ledger import Ledger
    from dplib.results.run import BudgetSummary

Dataset = Annotated[str, typer.Argument(help="A data set's name in params.yaml.")]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask.")]


def budget(as_json: AsJson = False) -> None:
    """Show what was spent on each data set, and what is left."""
    from dplib.report.descriptions import describe_budget
    from dplib.stages.preview import open_stored
    from dplib.workspace.accounts import account_of
    from dplib.workspace.ledgers import open_ledger, remember

    with open_stored() as stored:
        ledger, summaries = open_ledger(stored.params, stored.marks), {}
        for name in stored.params.datasets:
            account = account_of(stored.params, name, stored.marks)
            summaries[name] = ledger.balance(account).summary(account)
        unread = stored.unreadable()
    remember(ledger)  # so that `dplib move-ledger` finds it
    if as_json:
        datasets = {name: summary.model_dump() for name, summary in summaries.items()}
        show({"ledger": str(ledger), "datasets": datasets, "unread_datasets": [*unread]}, as_json)
        return
    for name, summary in summaries.items():
        print(f"{name}: {describe_budget(summary)}")
        for when, what in sorted(_events(summary), key=lambda event: event[0]):
            print(f"  {when}  {what}")
        if name in unread:
            print(
                "  Its records cannot be read, so runs on them under another name may be missing."
            )
    print(f"Ledger: {ledger}")


def raise_budget(
    dataset: Dataset,
    ledger_lost: Annotated[
        bool,
        typer.Option("--ledger-lost", help="Go on without the ledger that its budget moved to."),
    ] = False,
) -> None:
    """Record the budget that params.yaml now has, though it is higher than the one that binds."""
    with _account(dataset, ledger_lost) as (ledger, account):
        ledger.raise_budget(account)
        _print_budget(ledger, account)
    if ledger_lost:
        print("What was spent in a lost ledger is not counted here, and adds to this budget.")
    print("The guarantee is only that of the highest budget that you would ever have allowed.")


def convert_budget(dataset: Dataset, yes: Yes = False) -> None:
    """Let a budget that adds epsilons admit more runs, at the price of twice its delta."""
    with _account(dataset) as (ledger, account):
        scratch, before = ledger.dry_run(), ledger.balance(account).summary(account)
        if not (before.budget and before.left and scratch.convert(account)):
            raise InputError(f"{dataset} has no budget that only adds epsilons; nothing to convert")
        after, delta = scratch.balance(account).summary(account), before.budget.delta
        assert after.left  # converting keeps the budget
        print(
            f"Runs like the last that still fit: {before.left.runs} now, and "
            f"{after.left.runs} after converting. The guarantee of all runs on {dataset} "
            f"together then has delta {2 * delta:g}, in place of {delta:g}."
        )
        if not (yes or (sys.stdin.isatty() and typer.confirm("This cannot be undone. Go on?"))):
            command = f"dplib convert-budget {dataset} --yes"
            raise InputError(f"nothing was changed; to go on, run `{command}`")
        ledger.convert(account)
        _print_budget(ledger, account)


def relate_units(
    dataset: Dataset,
    same: Annotated[
        bool, typer.Option("--same", help="It is the earlier unit, under another name.")
    ] = False,
    contains: Annotated[
        bool, typer.Option("--contains", help="Each holds several of the earlier unit.")
    ] = False,
) -> None:
    """Say how the unit in params.yaml relates to the one that earlier runs protected."""
    from dplib.ledger.units import describe
    from dplib.params.loading import load_params
    from dplib.workspace.erasures import follow_rename

    if same == contains:
        raise InputError("give either --same or --contains")
    if same and (columns := follow_rename(load_params(), dataset)):
        print(f"The ids that were erased in {' and '.join(columns)} now apply to the new `unit`.")
    with _account(dataset) as (ledger, account):
        earlier = " and ".join(map(describe, ledger.relate_units(account, same)))
    unit = describe(account.unit)
    if not earlier:
        print(f"The runs on {dataset} can be added to those for each {unit} already.")
    elif same:
        print(f"On {dataset}, {earlier} and {unit} now count as one unit.")
    else:
        print(
            f"From now on the budget of {dataset} is for each {unit}. The runs for each {earlier} "
            f"stay in its total, but no epsilon bounds what they tell of a whole {unit}, and later "
            f"releases say so. Each later run costs a single {earlier} twice its epsilon."
        )


def move_ledger() -> None:
    """Move this workspace's budgets to the ledger in DPLIB_LEDGER, a file or a server."""
    from dplib.stages.preview import open_stored
    from dplib.workspace.ledgers import chosen_ledger, move_to, named_ledger

    if not chosen_ledger():
        raise InputError(
            "first name the new ledger in DPLIB_LEDGER, like postgresql://HOST/DATABASE"
        )
    target = named_ledger()
    with open_stored() as stored:
        moved = move_to(target, stored.params, stored.marks)
    print(f"Charges moved to {target}: {moved}. Keep DPLIB_LEDGER set, and commit dplib.json.")


@contextmanager
def _account(dataset: str, ledger_lost: bool = False) -> Iterator[tuple["Ledger", "Account"]]:
    from dplib.stages.preview import open_stored
    from dplib.workspace.accounts import account_of
    from dplib.workspace.ledgers import give_up_lost_ledger, open_to_charge

    with open_stored() as stored:
        stored.params.dataset(dataset)  # which suggests the near name
        account = account_of(stored.params, dataset, stored.marks)
        if ledger_lost:
            give_up_lost_ledger(account.identifiers)
        yield open_to_charge(stored.params, stored.marks), account


def _print_budget(ledger: "Ledger", account: "Account") -> None:
    from dplib.report.descriptions import describe_budget

    print(f"{account.name}: {describe_budget(ledger.balance(account).summary(account))}")


def _events(summary: "BudgetSummary") -> Iterator[tuple[str, str]]:
    from dplib.report.descriptions import describe_epsilon

    for recorded in summary.budgets:
        limit = (b := recorded.budget) and f"epsilon {b.epsilon:g}, delta {b.delta:g}"
        yield recorded.declared, f"budget set to {limit or 'none: public data'}"
    for each in summary.charges:
        cost = "not covered"
        if each.epsilon is not None:
            cost = f"{describe_epsilon(each.epsilon)}, delta {each.delta:g}"
        state = "" if each.finished else ", unfinished"
        yield each.created, f"{each.experiment}: {each.kind}, {cost}{state}"
