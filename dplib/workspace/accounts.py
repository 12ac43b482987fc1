"""Which account of the ledger a data set of params.yaml draws on."""

import os
import re
from collections.abc import Callable, Collection, Iterable
from hashlib import sha256
from pathlib import Path

from dplib.data.identity import WEAK, true_path
from dplib.data.simulated.samples import SAMPLE_HASHES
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

FoundMarks = Callable[[str], Collection[str]]  # those that reading a data set gave, by its name

LOCAL = ("name:", "path:", "file:")  # strangers use the same names, so these hold in one workspace
_DECLARED = (*LOCAL, "outside:")  # the marks that do not come from the records
_ALL_WITHIN = re.compile(r"(/\*+)+/*$")  # a glob that means its whole folder


def ingested_marks(name: str) -> list[str]:
    """What the `ingest` stage found last, if it has run."""
    return marks_in(out("ingest", name))


def marks_in(folder: Path) -> list[str]:
    """Those in a folder as `ingest` writes it."""
    return read_json(folder / "marks.json") if (folder / "marks.json").is_file() else []


def account_of(params: Params, name: str, found: FoundMarks = ingested_marks) -> Account:
    """The account of a data set. Entries over the same data share it, under the tightest budget."""
    stamp = read_stamp()
    unmatched = {other: _marks(params, other, found(other), stamp) for other in params.datasets}
    marks, entries = unmatched.pop(name), [name]
    declared = frozenset(mark for mark in marks if mark.startswith(_DECLARED))
    while same := [other for other in unmatched if unmatched[other] & marks]:
        marks = marks.union(*(unmatched.pop(other) for other in same))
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
    return Account(name, marks, declared, tightest(budgets), _unit(params.datasets[name]))


def declared_budget(dataset: BaseDataset) -> Budget | None:
    """The budget of this entry alone."""
    return Budget(**dataset.budget.model_dump()) if dataset.budget else None


def is_sample(found: Collection[str], stamp: Stamp) -> bool:
    """Whether these are the marks of the simulated samples, in a workspace laid out on them."""
    contents = {mark.removeprefix("content:") for mark in found if mark.startswith("content:")}
    return stamp.samples and bool(contents) and contents <= SAMPLE_HASHES


def ledger_marks(marks: Iterable[str], scope: str) -> frozenset[str]:
    """Marks as the ledger holds them, without those that strangers may have too."""
    strong = (mark for mark in marks if not mark.startswith(WEAK))
    return frozenset(f"{mark}@{scope}" if mark.startswith(LOCAL) else mark for mark in strong)


def _unit(dataset: BaseDataset) -> str:
    return span_unit(dataset.span_hours) if dataset.span_hours else dataset.unit or RECORD


def _marks(params: Params, name: str, found: Collection[str], stamp: Stamp) -> frozenset[str]:
    marks = [f"name:{name}", *found]
    if path := params.datasets[name].path:  # which simulated data lacks
        true = true_path(_ALL_WITHIN.sub("", path))
        marks += [f"path:{path}", f"path:{true}"]
        if Path(true).parts[:1] == ("..",):  # one place, from whichever workspace it is named
            marks.append(f"outside:{os.path.realpath(true)}")
    if is_sample(found, stamp):
        # They protect nobody. So each workspace's are its own, and apart from real data that later
        # takes their name.
        scope = sha256(f"samples {stamp.scope}".encode()).hexdigest()[:8]
        return frozenset(f"{mark}/{scope}@{stamp.scope}" for mark in ledger_marks(marks, scope))
    return ledger_marks(marks, stamp.scope)
