"""Which account a data set draws on, and the budget and rules that bind that account.

A data set is recognised by its identifiers: its name, its path and hashes of its contents. Data
sets that share an identifier share an account. The table `marks` holds the identifiers.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from uuid import uuid4

from dplib.errors import InputError
from dplib.ledger.budget import Budget, Composition, Limit
from dplib.ledger.sides import Side
from dplib.ledger.store import Database, Row, insert, now, select, select_in

ACCOUNT_TABLES = ("marks", "budgets", "rules", "units", "charges")


@dataclass(frozen=True)
class Account:
    """A data set as a workspace declares it. Public data has no `budget`."""

    name: str
    identifiers: frozenset[str]
    declared: frozenset[str]  # those of the identifiers that the user chose, and the data did not
    budget: Budget | None
    unit: str
    split: str | None = None  # names the hash that holds units out, where one does
    in_workspace: bool = True  # or else Python declares it, and no command can change it

    def side(self, is_held_out: bool) -> Side | None:
        """Its held-out units or its training units, if no unit can be among both."""
        return Side(self.split, is_held_out) if self.split else None


@dataclass(frozen=True)
class OpenAccount:
    """An account as the ledger has it."""

    number: str
    budget: Budget | None  # the one that binds, which may be under the declared one
    rules: tuple[Composition, ...]  # none before the first charge

    @property
    def limit(self) -> Limit | None:
        """The budget with its rules. Before the first charge, the likeliest rule is assumed."""
        if (budget := self.budget) is None:
            return None
        usual = Composition("renyi", budget.renyi_order) if budget.renyi_order else None
        rules = self.rules or (usual or Composition("either", budget.best_order),)
        return Limit(budget.epsilon, budget.delta, rules)


def open_account(database: Database, account: Account, raising: bool = False) -> OpenAccount:
    """Record an account. After its first charge, only `raising` can increase its budget."""
    known = accounts_with(database, account.identifiers)
    check_not_moved(database, account.name, known)
    number, recorded = join_accounts(database, known, account.identifiers)
    rules, budget = _rules(database, number), account.budget
    if rules and budget and budget.renyi_order and ("renyi", budget.renyi_order) not in rules:
        orders = [rule.order for rule in rules if rule.kind == "renyi"]
        remedy = f"set `renyi_order: {orders[0]:g}`" if orders else "remove `renyi_order`"
        raise InputError(f"the way a budget adds up is fixed by its first charge; {remedy}")
    if rules and not raising:
        budget = tightest([budget, recorded])
    record_budget(database, number, budget)
    return OpenAccount(number, budget, rules)


def check_not_moved(database: Database, name: str, numbers: Collection[str]) -> None:
    """Refuse a data set if any of its accounts has gone on in another ledger."""
    for move in moves_of(database, numbers):
        raise moved_away(name, move["place"])


def moved_away(name: str, place: str) -> InputError:
    """The refusal of a data set whose budget is kept in another ledger."""
    return InputError(
        f"the budget of {name} was moved to the ledger {place}; name that in DPLIB_LEDGER. If it "
        "is lost for good, lower `budget` by all that was spent there, and run "
        f"`dplib raise-budget {name} --ledger-lost` in a workspace on that data. "
        "`dplib init --confirm` makes one for nothing; do not train in it, since it reads the "
        "data's settings without noise"
    )


def accounts_with(database: Database, identifiers: Iterable[str]) -> set[str]:
    """The numbers of the accounts that have any of these identifiers."""
    return {row["account"] for row in select_in(database, "marks", "mark", identifiers)}


def add_identifiers(database: Database, number: str, identifiers: Iterable[str]) -> None:
    """Have these identifiers lead to an account, except those that lead to one already."""
    insert(database, "marks", *({"mark": each, "account": number} for each in identifiers))


def moves_of(database: Database, subjects: Iterable[str]) -> list[Row]:
    """Return a row for each of these accounts or workspaces that has moved to another ledger."""
    return select_in(database, "moves", "subject", subjects)


def join_accounts(
    database: Database, numbers: Collection[str], identifiers: Iterable[str]
) -> tuple[str, Budget | None]:
    """Merge accounts and add identifiers. Returns the account's number and binding budget."""
    budgets = [binding_budget(database, each) for each in numbers]
    number = min(numbers, default=uuid4().hex)
    for other in set(numbers) - {number}:
        for table in ACCOUNT_TABLES:
            database.execute(f"UPDATE {table} SET account = ? WHERE account = ?", (number, other))
    add_identifiers(database, number, identifiers)
    return number, tightest(budgets)


def binding_budget(database: Database, number: str) -> Budget | None:
    """Return the last recorded budget, if any charge was made under a budget."""
    history = budget_history(database, number)
    return history[-1][1] if history and _rules(database, number) else None


def budget_history(database: Database, number: str) -> list[tuple[str, Budget | None]]:
    """When each budget was recorded, oldest first."""
    query = "SELECT created, epsilon, delta, renyi_order FROM budgets WHERE account = ?"
    rows = database.execute(f"{query} ORDER BY number", (number,))
    return [(created, Budget(*budget) if budget[0] else None) for created, *budget in rows]


def record_budget(database: Database, number: str, budget: Budget | None) -> None:
    """Record a budget, unless it equals the last one."""
    if [each for _, each in budget_history(database, number)[-1:]] != [budget]:
        figures = budget._asdict() if budget else dict.fromkeys(Budget._fields)
        insert(database, "budgets", {"account": number, "created": now(), **figures})


def tightest(budgets: Iterable[Budget | None]) -> Budget | None:
    """The least epsilon and the least delta, with the first one's order."""
    if not (given := [each for each in budgets if each]):
        return None
    return given[0]._replace(
        epsilon=min(each.epsilon for each in given), delta=min(each.delta for each in given)
    )


def _rules(database: Database, number: str) -> tuple[Composition, ...]:
    rows = select(database, "SELECT * FROM rules WHERE account = ?", number)
    return tuple(sorted({Composition(row["kind"], row["renyi_order"]) for row in rows}))
