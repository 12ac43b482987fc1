"""Which account of the ledger a data set of params.yaml draws on."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterable
from hashlib import sha256
from pathlib import Path

from dplib.data.hashes import SAMPLE_HASHES, WEAK, true_path
from dplib.errors import InputError
from dplib.files import read_json
from dplib.ledger.accounts import Account, tightest
from dplib.ledger.budget import Budget
from dplib.ledger.store import RECORD
from dplib.params.datasets import BaseDataset
from dplib.params.loading import Params
from dplib.privacy.statement import span_unit
from dplib.workspace.paths import out
from dplib.workspace.stamp import Stamp, read_stamp

Identify = Callable[[str], Collection[str]]  # from a data set's name to what reading it found

LOCAL = ("name:", "path:", "file:")  # strangers use the same names, so these hold in one workspace
_DECLARED = (*LOCAL, "outside:")  # the identifiers that do not come from the records
_ALL_WITHIN = re.compile(r"(/\*+)+/*$")  # a glob that means its whole folder


def ingested_identifiers(name: str) -> list[str]:
    """Return the identifiers that the `ingest` stage found last, if it has run."""
    return identifiers_in(out("ingest", name))


def identifiers_in(folder: Path) -> list[str]:
    """Return the identifiers in a folder that `ingest` wrote."""
    return read_json(folder / "marks.json") if (folder / "marks.json").is_file() else []


def account_of(params: Params, name: str, found: Identify = ingested_identifiers) -> Account:
    """The account of a data set. Entries over the same data share it, under the tightest budget."""
    stamp = read_stamp()
    unmatched = {each: _identifiers(params, each, found(each), stamp) for each in params.datasets}
    identifiers, entries = unmatched.pop(name), [name]
    declared = frozenset(each for each in identifiers if each.startswith(_DECLARED))
    while same := [other for other in unmatched if unmatched[other] & identifiers]:
        identifiers = identifiers.union(*(unmatched.pop(other) for other in same))
        entries += same
    budgets = [budget for each in entries if (budget := declared_budget(params.datasets[each]))]
    if 0 < len(budgets) < len(entries):
        raise InputError(
            f"the data sets {' and '.join(entries)} hold the same data, which cannot be both "
            "public and private; give each of them the `budget`"
        )
    if len({budget.renyi_order for budget in budgets}) > 1:
        raise InputError(
            f"the data sets {' and '.join(entries)} hold the same data, and so share a budget; "
            "give them the same `renyi_order`"
        )
    dataset = params.datasets[name]
    split = _split(dataset, name, stamp) if dataset.budget and dataset.held_out_units else None
    return Account(name, identifiers, declared, tightest(budgets), _unit(dataset), split)


def declared_budget(dataset: BaseDataset) -> Budget | None:
    """The budget of this entry alone."""
    return Budget(**dataset.budget.model_dump()) if dataset.budget else None


def is_sample(found: Collection[str], stamp: Stamp) -> bool:
    """Whether these identify the simulated samples, in a workspace that was laid out on them."""
    contents = {each.removeprefix("content:") for each in found if each.startswith("content:")}
    return stamp.samples and bool(contents) and contents <= {*SAMPLE_HASHES, *stamp.edited_samples}


def ledger_identifiers(identifiers: Iterable[str], scope: str) -> frozenset[str]:
    """Return identifiers as the ledger holds them, without those that strangers may share."""
    strong = (each for each in identifiers if not each.startswith(WEAK))
    return frozenset(f"{each}@{scope}" if each.startswith(LOCAL) else each for each in strong)


def _unit(dataset: BaseDataset) -> str:
    return span_unit(dataset.span_hours) if dataset.span_hours else dataset.charged_unit or RECORD


def _split(dataset: BaseDataset, name: str, stamp: Stamp) -> str:
    """Names all that decides a unit's side. Another data set may have other ids for its people."""
    keys = dataset.meaning()  # a record is known by what is read of it
    if dataset.unit:
        keys = {key: keys.get(key) for key in ("kind", "unit", "layout", "similar_ids", "split")}
    return sha256(json.dumps([stamp.scope, name, keys], sort_keys=True).encode()).hexdigest()[:32]


def _identifiers(params: Params, name: str, found: Collection[str], stamp: Stamp) -> frozenset[str]:
    identifiers = [f"name:{name}", *found]
    if path := params.datasets[name].path:  # which simulated data lacks
        true = true_path(_ALL_WITHIN.sub("", path))
        identifiers += [f"path:{path}", f"path:{true}"]
        if Path(true).parts[:1] == ("..",):  # one place, from whichever workspace it is named
            identifiers.append(f"outside:{os.path.realpath(true)}")
    if is_sample(found, stamp):
        # They protect nobody. So each workspace's are its own, and apart from real data that later
        # takes their name.
        scope = sha256(f"samples {stamp.scope}".encode()).hexdigest()[:8]
        scoped = ledger_identifiers(identifiers, scope)
        return frozenset(f"{each}/{scope}@{stamp.scope}" for each in scoped)
    return ledger_identifiers(identifiers, stamp.scope)
