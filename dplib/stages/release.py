"""Put a model into release/NAME, unless it fails a gate or is clearly worse than the one there.

DVC clears a stage's outputs before it runs, and a release cannot be made again. So the output that
DVC knows of is a receipt, and release/ is beyond its reach.
"""

import json
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from dplib.errors import InputError
from dplib.files import read_json, write_json
from dplib.ledger.accounts import Account
from dplib.ledger.charges import Charge
from dplib.ledger.ledger import Ledger
from dplib.params.datasets import BaseDataset
from dplib.privacy.statement import (
    CHANGED_IDS,
    GATED,
    NOT_COVERED,
    PUBLIC_RECORDS,
    PUBLIC_START,
    SIMULATED_CLIENT,
    VALIDATED,
    Statement,
    chained,
)
from dplib.registry import is_factory
from dplib.release.folder import not_finite, write_release
from dplib.results.run import GateResults, Receipt, RunRecord
from dplib.stages.dependencies import training_settings
from dplib.stages.paid import deposit, files_in, released_key
from dplib.stages.plan import planned
from dplib.stages.promotion import Promotion, exact_failures
from dplib.stages.public import declare_budgets
from dplib.stages.restore import is_in_place
from dplib.stages.schedule import Lineage
from dplib.stages.trained import (
    INITIAL,
    RUN,
    ExperimentContext,
    check_code,
    read_receipt,
    read_run,
    receipt_path,
    release_settings,
    repeat_folders,
)
from dplib.stages.unreadable import why_held_back
from dplib.startup import shareable_files
from dplib.workspace.accounts import account_of, declared_budget
from dplib.workspace.ledgers import open_to_charge, paid_schema, remember
from dplib.workspace.paths import RELEASES, out
from dplib.workspace.sources import list_watched

if TYPE_CHECKING:
    from dplib.workloads.base import Workload

_CHOICES = "(choices)"  # beside the published metrics in the ledger


def release(name: str) -> None:
    """Write the receipt, and release/NAME if the model may be released."""
    if why_held_back(name):
        write_json(receipt_path(name), Receipt(id=None).model_dump())
        return
    context, run = ExperimentContext(planned(), name), read_run(name)
    ledger = open_to_charge(context.params)
    deposit(ledger, files_in(out("train", name)), training_settings(context.params, name))
    for folder in repeat_folders(name):  # the models are stored by now
        ledger.store.remove_checkpoints(read_json(folder / RUN)["id"])
    if is_factory(context.experiment.workload):
        check_code(name, run)
        list_watched(context.params)  # a module may have been missing when `plan` ran
    account = account_of(context.params, context.experiment.dataset)
    if not run.mechanism or run.paired:  # anyone can redraw the noise of a paired run
        receipt = _receipt(context, run, exact_failures(name, context.experiment.require))
    elif context.dataset.to_confirm:  # so that no gate decides anything yet
        receipt = _receipt(context, run, exact_failures(name, context.experiment.require))
        print(
            f"{name} is withheld until `unconfirmed` is removed from params.yaml", file=sys.stderr
        )
    else:
        charge = _charge_for(context, ledger)
        promotion = Promotion(context.params, name, ledger, account, charge)
        receipt = _receipt(context, run, promotion.failed_gates())
        if not receipt.gates.failed:
            _promote(promotion, run, receipt)
        promotion.close()
        _take_level(context, ledger, account)
    write_json(receipt_path(name), receipt.model_dump(mode="json"))


def _receipt(context: ExperimentContext, run: RunRecord, failed: list[str]) -> Receipt:
    for failure in failed:  # the report stage fails on these, once it has recorded them
        print(f"{context.name} is withheld: {failure}", file=sys.stderr)
    gates = GateResults(required=[*context.experiment.require], failed=failed)
    return Receipt(id=run.id, gates=gates)


def _charge_for(context: ExperimentContext, ledger: Ledger) -> Charge:
    name = context.name
    if (charge := ledger.charge_for(context.weights())) is None:
        raise InputError(
            f"the ledger {ledger} has not charged for the weights of {name}, so they are not "
            "released; name the ledger that they were trained under in DPLIB_LEDGER, or pay "
            f"for new ones with `dplib retrain {name}`"
        )
    return charge


def _promote(promotion: Promotion, run: RunRecord, receipt: Receipt) -> None:
    """Write the release, unless the model in service is clearly better."""
    name, ledger, charge = promotion.name, promotion.ledger, promotion.training
    if not_finite(weights := promotion.weights()):
        raise InputError(f"the weights of {name} are not finite; lower training.learning_rate")
    if ledger.has_sources(charge):
        declare_budgets(promotion.params, ledger)
        ledger.check_sources(charge)
    files, config = promotion.workload().export(weights)
    if why := promotion.why_not():
        receipt.not_promoted = why
        print(f"{name} is withheld: {why}", file=sys.stderr)
        return
    receipt.settings = release_settings(name)
    receipt.statement = _left_alone(name, receipt)
    if not receipt.statement:
        statement = _statement(promotion, run)
        with shareable_files():
            receipt.statement = write_release(RELEASES / name, files, config, statement)
    ledger.add_keys(charge, [released_key(charge)])


def _left_alone(name: str, new: Receipt) -> Statement | None:
    """The release in place, if only the data is new. Writing it again would show that it is."""
    old = read_receipt(name) if receipt_path(name).is_file() else new
    is_same = (old.id, old.settings) == (new.id, new.settings)
    return old.statement if is_same and old.statement and is_in_place(name, old.statement) else None


def _take_level(context: ExperimentContext, ledger: Ledger, account: Account) -> None:
    """Make the first check for staleness now, since the data may have shifted by the next run."""
    if context.dataset.budget and context.experiment.retraining(context.dataset) == "stale":
        digests = read_json(out("validate", context.experiment.dataset) / "digests.json")
        staleness = Lineage(context.params, context.name, ledger, account, digests).staleness()
        if staleness and staleness.is_due():
            staleness.check()


def _statement(context: Promotion, run: RunRecord) -> Statement:
    """The statement, whose mechanisms are those that the ledger charged."""
    ledger, account, charge = context.ledger, context.account, context.training
    workload = context.workload()
    ledger.declare(account)
    published = _publish_metrics(context)
    experiment, clients = context.experiment, run.simulated_clients
    applies = {
        VALIDATED: not context.dataset.public,
        CHANGED_IDS: context.dataset.unit and context.entries(),
        PUBLIC_RECORDS: experiment.reads_public(context.dataset),
        GATED: context.is_gated_exactly(),
        PUBLIC_START: (out("train", context.name) / INITIAL).exists() and not run.parent,
    }
    # The weights were trained on the one, and the config shows the other. They are seldom two.
    trained_on = run.schema_charge is not None and ledger.find(run.schema_charge)
    if trained_on is None:
        raise InputError(f"the ledger {ledger} lacks the charge for the settings of {context.name}")
    found = (trained_on, paid_schema(ledger, context.dataset, account))
    schemas = {each.id: each for each in found if each}
    charges = [charge, *schemas.values(), *([published] if published else [])]
    budget = declared_budget(context.dataset)
    own = Statement.of(
        [entry for each in charges for entry in each.cost.mechanisms],
        charge.cost.delta,
        id=charge.id,
        created=charge.created,
        decisions=context.entries(),
        search=run.choice,
        population=clients or run.population,
        public_data=context.dataset.public and run.public,
        spent_before=ledger.spent_before(charge, account, budget, schemas.keys()),
        declared=_declared_keys(context.dataset, [*schemas.values()]),
        metrics=_present_metrics(published, workload),
        not_covered=(
            *NOT_COVERED,
            *workload.caveats(),
            *(each for each in applies if applies[each]),
        ),
        **(SIMULATED_CLIENT if clients else workload.unit_facts()),
        **dict(run.method),
    )
    return chained(own, run.parent.links(), ()) if run.parent else own


def _publish_metrics(context: Promotion) -> Charge | None:
    settings, ledger = context.experiment.release, context.ledger
    if (epsilon := settings.metrics_epsilon) is None:
        return None
    from dplib.privacy.statistics import noisy_means

    workload, device = context.workload(), context.device
    model = workload.from_weights(context.weights())
    scores = workload.published_scores(model, context.splits(), device, settings.metrics_cap)
    exact = {metric: each.values for metric, each in scores.items()}
    caps = {metric: each.cap for metric, each in scores.items()}

    def add_noise() -> dict[str, Any]:
        means = {k: mean.model_dump() for k, mean in noisy_means(exact, caps, epsilon).items()}
        return means | ({_CHOICES: choices} if (choices := workload.choices()) else {})

    published = ledger.publish(context.account, context.training, epsilon, add_noise)
    remember(ledger)
    if published.cost.epsilon != epsilon:
        print(f"{context.name}: this model's metrics were already published, and stay as they are")
    return published


def _present_metrics(published: Charge | None, workload: "Workload[Any]") -> dict[str, Any] | None:
    """The published metrics, without those of other answers than the release now gives."""
    if not (published and published.result):
        return None
    metrics: dict[str, Any] = json.loads(published.result)
    if (then := metrics.pop(_CHOICES, "")) == workload.choices():
        return metrics
    if changed := [*filter(workload.is_changed_by_choices, metrics)]:
        print(
            f"warning: {published.experiment}: the release now leaves out its "
            f"{', '.join(changed)}, published with {then or 'no adjustment'}",
            file=sys.stderr,
        )
    return {name: mean for name, mean in metrics.items() if name not in changed} or None


def _declared_keys(dataset: BaseDataset, schemas: Sequence[Charge]) -> tuple[str, ...]:
    """The data set's keys that are set to anything but what the votes of `dplib init` found."""
    answers = {k: v for charge in schemas for k, v in json.loads(charge.result or "{}").items()}
    keys = () if dataset.public else dataset.shown_keys
    given = dataset.model_dump(mode="json", include=set(keys), exclude_unset=True)
    return tuple(k for k in keys if given.get(k) and not dataset.is_as_voted(k, given[k], answers))
