"""Tell each experiment's `train` stage which data its model is of, and whether a new one is due."""

from collections import defaultdict
from functools import cache, partial
from uuid import uuid4

from dplib.errors import InputError
from dplib.files import read_json, write_json
from dplib.ledger.budget import Cost
from dplib.stages.dependencies import training_digest
from dplib.stages.plan import LEDGER, planned, retry_note
from dplib.stages.schedule import Lineage, Occasion
from dplib.stages.trained import PARENT, RUN
from dplib.stages.unreadable import NOTE, held_back, unreadable_datasets
from dplib.workspace.accounts import account_of
from dplib.workspace.ledgers import open_ledger, open_to_charge
from dplib.workspace.paths import out
from dplib.workspace.stamp import read_stamp

_CAUSES = {
    "period": "its period is over",
    "stale": "the model in service is stale",
    "asked": "`dplib retrain` asked for it",
}


def fingerprint() -> None:
    """Write out/fingerprint and out/schedule. An experiment that has to wait gets a note."""
    params, retrain = planned(), read_stamp().retrain
    unreadable = unreadable_datasets(params)
    held = held_back(params, unreadable)
    can_compare = not any(params.datasets[name].budget for name in unreadable)
    for name, dataset in params.datasets.items():
        if dataset.public_path and can_compare and name not in unreadable:
            from dplib.stages.public import check_public  # slow to load, and seldom needed

            check_public(params, name)
    out("schedule").mkdir(parents=True, exist_ok=True)
    ledger, promised = cache(partial(open_ledger, params)), defaultdict[object, list[Cost]](list)
    for name, experiment in params.experiments.items():
        folder, asked = out("fingerprint", name), retrain.get(name, [])
        if name in held:
            write_json(folder / NOTE, held[name])
            write_json(folder / "train.json", None)
            continue
        digests = read_json(out("validate", experiment.dataset) / "digests.json")
        occasion = Occasion(training_digest(params, name, digests), asked)
        if not params.datasets[experiment.dataset].public:
            try:
                account = account_of(params, experiment.dataset)
                lineage = Lineage(params, name, ledger(), account, digests)
                occasion = _decide(lineage, asked, promised[account.identifiers])
            except InputError:
                # With no model to keep, `train` can give the refusal, and hold up no other.
                if (out("train", name) / RUN).is_file():
                    raise
                write_json(retry_note(LEDGER), uuid4().hex)  # DVC cannot see the cause go
        for split, digest in (digests | {"train": occasion.dependency}).items():
            write_json(folder / f"{split}.json", digest)
        if occasion.parent:
            write_json(folder / PARENT, occasion.parent.model_dump(mode="json"))
        if schedule := occasion.schedule:
            write_json(out("schedule") / f"{name}.json", schedule.model_dump(mode="json"))
            if schedule.cause:
                print(f"{name}: a training is due, since {_CAUSES[schedule.cause]}")


def _decide(lineage: Lineage, asked: list[str], promised: list[Cost]) -> Occasion:
    """Make any check that is due, and add the cost of a due training to `promised`."""
    lineage.adopt()
    if (staleness := lineage.staleness()) and staleness.is_due():
        open_to_charge(lineage.params)  # which refuses a ledger that may not pay
        staleness.check()
    occasion = lineage.occasion(asked, promised)
    promised += occasion.costs
    return occasion
