"""Buy the facts of a data set that a release will show, once, and keep them in the ledger."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from hashlib import sha256

from dplib.data.proposal.draft import Draft, default_budget
from dplib.data.proposal.votes import POPULATION, Answers, Count, Vote
from dplib.ledger.accounts import Account, accounts_with, check_not_moved
from dplib.ledger.budget import Budget, BudgetError, Cost, ThresholdError
from dplib.ledger.charges import ID_RULES
from dplib.ledger.ledger import Ledger
from dplib.ledger.store import RECORD
from dplib.params.datasets import Budget as DeclaredBudget
from dplib.params.fields import fold, parse
from dplib.privacy.statement import SCHEMA, Laplace, total_epsilon
from dplib.workspace.accounts import LOCAL, ledger_identifiers
from dplib.workspace.ledgers import id_rules, keep_to_one_ledger

_COUNT = Laplace(epsilon=0.1, statistic=f"{SCHEMA}{POPULATION}")  # a deviation of 14 units
_LEAST_POPULATION = 10


@dataclass(frozen=True)
class LedgerPayer:
    """Charges the votes of `init` to a ledger, for the workspace that is being laid out."""

    ledger: Ledger
    scope: str

    def buy(
        self, draft: Draft, units: int, questions: Collection[str], count: Count
    ) -> tuple[Answers, str | None]:
        """The answers and the id of their charge. The same file never has to pay for them again."""
        name, given = draft.proposer.dataset_name, draft.given
        asked = {*questions, *(() if POPULATION in given else [POPULATION])}
        if not asked:
            return {}, None
        # Not by its paths, since the files are about to be copied to others.
        lasting = (each for each in draft.identity() if not each.startswith(LOCAL))
        identifiers = ledger_identifiers([f"name:{name}", *lasting], self.scope)
        dataset = draft.settings()
        unit = dataset.charged_unit or RECORD
        contents = sorted(each for each in identifiers if each.startswith("content:"))
        with self.ledger.store.transaction(commit=False) as database:  # before any noise is drawn
            check_not_moved(database, name, accounts_with(database, identifiers))
        keep_to_one_ledger(self.ledger, name, identifiers)
        rules = id_rules(dataset)
        voters = [contents, fold(unit), *sorted(rules.items())]
        if where := getattr(dataset, "where", None):  # other rows give other answers
            voters.append(sorted(where.items()))
        fingerprint = f"schema:{sha256(json.dumps(voters).encode()).hexdigest()}"
        for charge in self.ledger.schemas(fingerprint):
            if asked <= (answers := json.loads(charge.result or "{}")).keys():
                answers.pop(ID_RULES, None)
                return answers, charge.id

        from dplib.privacy.votes import noisy_count  # which loads torch

        answers, paid = {}, []
        if POPULATION in asked:
            noised = max(noisy_count(units, _COUNT), _LEAST_POPULATION)
            answers[POPULATION] = int(float(f"{noised:.{1 if noised < 100 else 2}g}"))
            paid = [_COUNT]
        population = answers.get(POPULATION) or dataset.population
        assert population
        budget = given.get("budget") or default_budget(population)
        declared = parse(DeclaredBudget, budget, "budget")
        vote = Vote(population, declared.delta, [*paid])
        answers |= count(vote)
        if not vote.entries:
            return answers, None
        delta = float(f"{declared.delta / 20:.3g}") if vote.entries != paid else 0.0
        cost = Cost(tuple(vote.entries), total_epsilon(vote.entries, delta).epsilon, delta)
        names = frozenset(each for each in identifiers if each.startswith(LOCAL))
        account = Account(name, identifiers, names, Budget(**declared.model_dump()), unit)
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
        keep_to_one_ledger(self.ledger, name, identifiers)
        return answers, charge.id
