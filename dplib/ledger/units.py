"""Which units an account's runs have protected. Epsilons add up only for the same unit."""

from collections.abc import Sequence

from dplib.errors import InputError
from dplib.ledger.accounts import Account
from dplib.ledger.budget import BudgetError
from dplib.ledger.charges import Charge
from dplib.ledger.store import RECORD, Database, insert
from dplib.params.fields import fold
from dplib.privacy.statement import SPAN

_UNKNOWN = "whole unit"  # of a charge that kept no name, and which any named unit may be


class Units:
    """The units of an account's private runs, and what the user has said of them."""

    def __init__(self, database: Database, number: str, charges: Sequence[Charge]) -> None:
        self._database, self._number = database, number
        # A schema stays in the workspace until a training for the same unit takes it along.
        self._used = {each.unit for each in charges if each.cost.kind in ("training", "metrics")}
        query = "SELECT unit, holder FROM units WHERE account = ?"
        self._within = {(unit, holder) for unit, holder in database.execute(query, (number,))}

    def check(self, account: Account) -> None:
        """Refuse a charge unless its unit holds that of every earlier one."""
        self._refuse_finer(account.unit)
        if others := self._unrelated(account.unit):
            command, new = f"dplib relate-units {account.name}", describe(account.unit)
            ways = [
                f"If those are one under two names, run `{command} --same`. "
                * _may_be_same(account.unit, others),
                f"If each {new} holds several, run `{command} --contains`. "
                * (account.unit != RECORD),
            ]
            if not account.in_workspace:
                ways = ["If those are one under two names, pass the earlier `unit_name`. "]
            raise BudgetError(
                f"this data's budget has been spent on protecting each {describe(others[0])}, and "
                f"this would protect each {new}. {''.join(ways)}Otherwise go back to the earlier "
                "unit. Nothing was charged."
            )

    def relate(self, unit: str, same: bool) -> list[str]:
        """Note that `unit` is, or else holds, each earlier one. Returns those."""
        self._refuse_finer(unit)
        if unit == RECORD and not same:
            raise InputError("a record holds no other unit; name the earlier column in `unit`")
        others = self._unrelated(unit)
        if same and not _may_be_same(unit, others):
            raise InputError("a span of time is no other unit; if it is the longer, use --contains")
        pairs = [(other, unit) for other in others] + [(unit, other) for other in others if same]
        rows = ({"account": self._number, "unit": each, "holder": held} for each, held in pairs)
        insert(self._database, "units", *rows)
        return others

    def finer_runs(self, unit: str, charges: Sequence[Charge]) -> int:
        """How many of these trainings did not protect `unit` whole."""
        units = [charge.unit for charge in charges if charge.cost.kind == "training"]
        return sum(each is not None and not self.holds(each, unit) for each in units)

    def _refuse_finer(self, unit: str) -> None:
        for holder in sorted(self._holders(unit)):
            if not self.holds(unit, holder):
                raise BudgetError(
                    f"this data's budget is for each {describe(holder)}, and a run that protects "
                    f"each {describe(unit)} has no finite price for one; go back to that unit. "
                    "Nothing was charged."
                )

    def _unrelated(self, unit: str) -> list[str]:
        unknown = [_UNKNOWN] if None in self._used and unit == RECORD else []
        named = [each for each in self._used if each is not None] + unknown
        return sorted(each for each in named if not self.holds(unit, each))

    def holds(self, holder: str, unit: str) -> bool:
        """Whether each `unit` is, or lies within, one `holder`."""
        return fold(holder) in map(fold, self._holders(unit))

    def _holders(self, unit: str) -> set[str]:
        found = {unit}
        while more := {to for each, to in self._within if fold(each) in map(fold, found)} - found:
            found |= more
        return found


def _may_be_same(unit: str, others: Sequence[str]) -> bool:
    return not any(each.startswith(SPAN) for each in (unit, *others))


def describe(unit: str) -> str:
    """A unit, as a message names it."""
    return unit or "record"
