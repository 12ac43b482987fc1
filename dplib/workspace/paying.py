"""Buy the facts of a data set that a release will show, once, and keep them in the ledger."""

import json
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from dplib.data.kinds import reader_of
from dplib.ledger.accounts import Account, accounts_with, check_not_moved
from dplib.ledger.budget import Budget, BudgetError, Cost, ThresholdError
from dplib.ledger.charges import ID_RULES
from dplib.ledger.ledger import Ledger
from dplib.ledger.store import RECORD
from dplib.params.datasets import BaseDataset
from dplib.params.datasets import Budget as DeclaredBudget
from dplib.params.fields import fold, parse
from dplib.privacy.statement import SCHEMA, Gaussian, Laplace, total_epsilon
from dplib.workspace.accounts import LOCAL, ledger_identifiers
from dplib.workspace.ledgers import id_rules, keep_to_one_ledger

if TYPE_CHECKING:
    from dplib.privacy.votes import Histograms

Answers = dict[str, Any]  # by question
POPULATION = "population"

_COUNT = Laplace(epsilon=0.1, statistic=f"{SCHEMA}{POPULATION}")  # a deviation of 14 units
_MU = 0.24  # of all histograms together, which is a seventh of the squared mu of epsilon 3
_LEAST_POPULATION = 10


def default_budget(population: int) -> dict[str, float]:
    """What `init` proposes. A run gets a tenth of its delta."""
    return {"epsilon": 10, "delta": float(f"1e-{max(5, math.ceil(math.log10(population)) + 1)}")}


@dataclass
class Vote:
    """The histograms of one schema. Their noise follows from the population alone."""

    population: int
    delta: float
    entries: list[Gaussian | Laplace] = field(default_factory=list)

    def histograms(
        self, about: str, questions: int, share: float, resolution: float, is_open: bool = False
    ) -> "Histograms":
        """Charge for a count that takes at most a `share` of the schema's squared mu.

        It takes less where its noise would be under the `resolution`, a share of the population.
        If it `is_open`, units may vote for answers that are not listed.
        """
        from dplib.privacy.votes import Histograms

        enough = resolution * self.population / math.sqrt(questions)
        noise = float(f"{max(least_noise(share), enough):.3g}")
        delta = threshold_delta(self.delta) if is_open else 0.0
        counted = Histograms(f"{SCHEMA}{about}", noise, questions, delta)
        self.entries.append(counted.entry)
        return counted


def least_noise(share: float) -> float:
    """The noise multiplier of a count that takes all of its share."""
    return 1 / (_MU * math.sqrt(share))


def threshold_delta(budget_delta: float) -> float:
    """Of one open count. Two take a tenth of a run's delta."""
    return float(f"{budget_delta / 200:.3g}")


@dataclass(frozen=True)
class Payer:
    """The ledger, and the workspace that is being laid out."""

    ledger: Ledger
    scope: str

    def buy(
        self,
        name: str,
        dataset: BaseDataset,
        given: dict[str, Any],
        units: int,
        questions: Collection[str],
        answer: Callable[[Vote], Answers],
    ) -> tuple[Answers, str | None]:
        """The answers and the id of their charge. The same file never has to pay for them again."""
        asked = {*questions, *(() if POPULATION in given else [POPULATION])}
        if not asked:
            return {}, None
        marks, unit = self._marks(name, dataset), dataset.unit or RECORD
        contents = sorted(mark for mark in marks if mark.startswith("content:"))
        with self.ledger.store.transaction(commit=False) as database:  # before any noise is drawn
            check_not_moved(database, name, accounts_with(database, marks))
        keep_to_one_ledger(self.ledger, name, marks)
        rules = id_rules(dataset)
        voters = [contents, fold(unit), *sorted(rules.items())]
        fingerprint = f"schema:{sha256(json.dumps(voters).encode()).hexdigest()}"
        for charge in self.ledger.schemas(fingerprint):
            if asked <= (answers := json.loads(charge.result or "{}")).keys():
                answers.pop(ID_RULES, None)
                return answers, charge.id

        from dplib.privacy.votes import noisy_count  # which loads torch

        answers, paid = {}, []
        if POPULATION in asked:
            count = max(noisy_count(units, _COUNT), _LEAST_POPULATION)
            answers[POPULATION], paid = int(float(f"{count:.{1 if count < 100 else 2}g}")), [_COUNT]
        population = answers.get(POPULATION) or dataset.population
        assert population
        declared = parse(
            DeclaredBudget, given.get("budget") or default_budget(population), "budget"
        )
        vote = Vote(population, declared.delta, [*paid])
        answers |= answer(vote)
        if not vote.entries:
            return answers, None
        delta = float(f"{declared.delta / 20:.3g}") if vote.entries != paid else 0.0
        cost = Cost(tuple(vote.entries), total_epsilon(vote.entries, delta).epsilon, delta)
        names = frozenset(mark for mark in marks if mark.startswith(LOCAL))
        account = Account(name, marks, names, Budget(**declared.model_dump()), unit)
        kept = answers | ({ID_RULES: rules} if rules else {})
        try:
            charge = self.ledger.buy_schema(account, fingerprint, cost, kept)
        except ThresholdError as error:
            raise ThresholdError(
                f"{error} Give public values with --set, or add --confirm if anyone may know what "
                "the file shows of them. If this data has no charge yet, you can leave out "
                "`renyi_order`"
            ) from None
        except BudgetError:
            raise BudgetError(
                f"the budget of this data has no room to find its settings, at epsilon "
                f"{cost.epsilon:g}; nothing was charged. Give public values with --set, or add "
                "--confirm if anyone may know what the file shows of them"
            ) from None
        keep_to_one_ledger(self.ledger, name, marks)
        return answers, charge.id

    def _marks(self, name: str, dataset: BaseDataset) -> frozenset[str]:
        """Those of its contents, since the file is about to be copied to another path."""
        with TemporaryDirectory(prefix="dplib-") as scratch:
            found = reader_of(dataset).ingest(dataset, Path(scratch, "records.parquet")).identity
        lasting = (mark for mark in found if not mark.startswith(LOCAL))
        return ledger_identifiers([f"name:{name}", *lasting], self.scope)
