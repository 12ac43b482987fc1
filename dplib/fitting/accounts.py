"""The budget that trainings from Python draw on, in the same ledger as the pipeline's."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from dplib.errors import InputError
from dplib.ledger import accounts
from dplib.ledger.budget import Budget
from dplib.ledger.file import LedgerFile
from dplib.ledger.ledger import Ledger
from dplib.ledger.store import RECORD
from dplib.params import datasets
from dplib.params.fields import parse, suggest
from dplib.privacy.statement import Spend

if TYPE_CHECKING:
    from dplib.params.loading import Params

_SOME_UNIT = "unit"  # where the caller groups rows, and has no word for a group


@dataclass(frozen=True)
class Account:
    """What all trainings on one data set may spend together. Pass it as `account`.

    A training is charged in full before its first step, or is refused if it would overspend.

    Args:
        name: Trainings that give the same name share the budget, from any folder or process. In a
            workspace, the name of a data set of params.yaml stands for that data set's budget.
        epsilon, delta: The budget, unless params.yaml has it. After the first charge, a higher one
            binds only once you call `raise_budget`.

    Example:
        >>> Account("a study's patients", epsilon=10, delta=1e-5).spent().epsilon
        0.0
    """

    name: str
    epsilon: float | None = None
    delta: float | None = None

    def spent(self) -> Spend:
        """The `epsilon` and `delta` that all runs have cost together, and the number of `runs`."""
        ledger, account = self._open(to_charge=False)
        return ledger.balance(account).spend

    def raise_budget(self) -> None:
        """Record this budget, though it is higher than the one that binds."""
        ledger, account = self._open(to_charge=True)
        ledger.raise_budget(account)

    def _open(self, to_charge: bool) -> tuple[Ledger, accounts.Account]:
        from dplib.workspace import ledgers  # which loads the readers of data
        from dplib.workspace.accounts import account_of, declared_budget

        if not (isinstance(self.name, str) and self.name.strip()):
            raise InputError("an account needs a name, such as that of its data set")
        given = {"epsilon": self.epsilon, "delta": self.delta}
        params, own = _params_in(Path()), frozenset({f"python:{_fold(self.name)}"})
        if params and (name := _dataset_named(self.name, params)):
            dataset = params.datasets[name]
            if not (budget := declared_budget(dataset)) or dataset.span_hours:
                raise InputError(
                    f"{self.name} is public or a single series, so it has no budget for units; "
                    "leave `account` out"
                )
            if any(value not in (None, getattr(budget, key)) for key, value in given.items()):
                raise InputError(
                    f"params.yaml gives {self.name} another budget; name the account alone, as "
                    f'`account="{self.name}"`'
                )
            account = replace(account_of(params, name), split=None)  # any unit may be read
            if None not in given.values():  # so it also opens elsewhere, and must share this budget
                ledgers.keep_to_one_ledger(ledgers.named_ledger(), name, own)
                names = {key: getattr(account, key) | own for key in ("identifiers", "declared")}
                account = replace(account, **names)
            return (ledgers.open_to_charge if to_charge else ledgers.open_ledger)(params), account
        for folder in Path.cwd().parents:
            if (above := _params_in(folder)) and _dataset_named(self.name, above):
                raise InputError(
                    f"{self.name} is a data set of the workspace {folder}; run this from that "
                    "folder, so that it draws on the same budget"
                )
        if None in given.values():
            near = f" ({suggest(self.name, [*params.datasets])})" if params else ""
            raise InputError(
                f"no params.yaml in this folder has a data set {self.name!r}{near}. If a workspace "
                "has it, run this from there; or else give its budget, like "
                f'`account=dplib.Account("{self.name}", epsilon=10, delta=1e-5)`'
            )
        budget = Budget(**parse(datasets.Budget, given, source="Account").model_dump())
        account = accounts.Account(self.name, own, own, budget, RECORD, in_workspace=False)
        return ledgers.open_by_name(account), account


def open_account(
    given: "Account | str", has_units: bool, unit_name: str | None
) -> tuple[Ledger, accounts.Account]:
    """The ledger, and the account as a training with these units draws on it."""
    if not isinstance(given, Account | str):
        raise InputError(
            "`account` should be a `dplib.Account`, or a data set's name in params.yaml"
        )
    ledger, account = (Account(given) if isinstance(given, str) else given)._open(to_charge=True)
    if account.unit == RECORD:
        unit = unit_name or (_SOME_UNIT if has_units else RECORD)
        return ledger, replace(account, unit=RECORD if unit == "record" else unit)
    if not has_units and unit_name != account.unit:
        raise InputError(
            f"the budget of {account.name} is for each {account.unit}; pass each row's in `units`, "
            f'or `unit_name="{account.unit}"` if no two rows have the same'
        )
    return ledger, account


def _fold(name: str) -> str:
    return name.strip().casefold()


def _dataset_named(name: str, params: "Params") -> str | None:
    alike = (each for each in params.datasets if _fold(each) == _fold(name))
    return name if name in params.datasets else next(alike, None)


def _params_in(folder: Path) -> "Params | None":
    from dplib.params.loading import load_params
    from dplib.workspace.format import STAMP
    from dplib.workspace.ledgers import NOTE, OLD_LEDGER

    # Other tools have a params.yaml too, and a workspace of format 1 has no stamp.
    file, own = folder / "params.yaml", LedgerFile(folder / OLD_LEDGER)
    # A ledger alone makes no workspace, since the user may keep theirs in that place.
    is_workspace = (folder / STAMP).is_file() or (
        file.is_file() and ((folder / NOTE).is_file() or own.version == 4)
    )
    return load_params(file) if is_workspace else None
