"""Which units a workspace's data sets are read without.

The list and its key are in the ledger, which every clone and worker shares and git never sees.
dplib.json has only a random id of the last request, so that a ledger without the list is refused.
Each id is listed with its column, and applies to no other unless the user says that it was renamed.
"""

import shlex
from collections.abc import Collection
from contextlib import suppress

from dplib.data.erased import ErasedUnits, keyed_hash
from dplib.errors import InputError
from dplib.ledger.erasures import ErasureList, add_erasures, read_erasures
from dplib.params.datasets import BaseDataset
from dplib.params.fields import fold
from dplib.params.loading import Params
from dplib.workspace.accounts import account_of
from dplib.workspace.format import STAMP
from dplib.workspace.ledgers import earlier_ledgers, named_ledger, open_ledger, read_note
from dplib.workspace.stamp import read_stamp

_EVERYWHERE = "column"


def erased_units(params: Params, name: str) -> ErasedUnits:
    """The units that were erased from a data set. Pass them to `leaving_out`."""
    dataset, erasures = params.dataset(name), open_erasures()
    refuse_other_columns(erasures, params, name)
    if not dataset.unit:
        return ErasedUnits({})
    return listed_under(erasures, labels_of(erasures, name, dataset), dataset)


def open_erasures() -> ErasureList:
    """The workspace's list, provided that the ledger has all that the workspace has seen of it."""
    stamp = read_stamp()
    if not stamp.erasure:  # as on a branch from before the first request
        with suppress(InputError, OSError):
            return read_erasures(named_ledger(), stamp.scope)
        return ErasureList()
    # `dplib move-ledger` reads the data while the list is still in the ledger that it leaves.
    for ledger in (named := named_ledger(), *earlier_ledgers(read_note())):
        if stamp.erasure in (erasures := read_erasures(ledger, stamp.scope)).requests:
            return erasures
    raise InputError(
        f"the ledger {named} lacks this workspace's list of erased units, so their data would be "
        "read again. Restore the workspace's ledger, or name its place in DPLIB_HOME or "
        f"DPLIB_LEDGER. If it is lost for good, remove `erasure` from {STAMP}, and run "
        "`dplib erase` again for each request"
    )


def labels_of(erasures: ErasureList, name: str, dataset: BaseDataset) -> list[str]:
    """All the labels that apply to a data set. Public records with the same ids are strangers'."""
    columns = {_unit(dataset), *_columns(erasures, _notes("renamed", name, dataset))}
    places = _places(name, dataset) + [_EVERYWHERE] * (not dataset.public)
    labels = [f"{place} {column}" for place in places for column in sorted(columns)]
    return labels if dataset.public else labels + shared_labels(erasures, dataset)


def shared_labels(erasures: ErasureList, dataset: BaseDataset) -> list[str]:
    """The labels of ids that apply wherever a `unit` has this name, or had before a rename."""
    return _labels_everywhere(erasures, _unit(dataset))


def _labels_everywhere(erasures: ErasureList, column: str) -> list[str]:
    earlier = _columns(erasures, [f"renamed {_EVERYWHERE} {column}"])
    return [f"{_EVERYWHERE} {each}" for each in sorted({column, *earlier})]


def note_column(params: Params, name: str) -> None:
    """Record that a data set added after a request has erased units, so that a rename is seen."""
    dataset, erasures = params.dataset(name), open_erasures()
    if dataset.public or not listed_under(erasures, shared_labels(erasures, dataset), dataset):
        return
    key = min(erasures.keys)
    if missing := frozenset(column_entries(key, name, dataset)) - erasures.columns:
        added = ErasureList(frozenset([key]), columns=missing)
        add_erasures(named_ledger(), read_stamp().scope, added)


def own_labels(name: str, dataset: BaseDataset) -> list[str]:
    """The labels of this data set alone, for the ids in its present `unit`."""
    return [f"{place} {_unit(dataset)}" for place in _places(name, dataset)]


def column_label(dataset: BaseDataset) -> str:
    """Stands for every private data set, present or future, whose `unit` has the same name."""
    return f"{_EVERYWHERE} {_unit(dataset)}"


def column_entries(key: str, name: str, dataset: BaseDataset) -> set[tuple[str, str]]:
    """The entries which say that a data set has erased units in its present `unit`."""
    return {(keyed_hash(key, place), _unit(dataset)) for place in _places(name, dataset)}


def refuse_other_columns(erasures: ErasureList, params: Params, name: str) -> None:
    """Refuse a data set whose erased units were listed by another column than its `unit`."""
    if not (columns := _other_columns(erasures, params, name)):
        return
    renamable = _renamable(erasures, params, name)
    column = min(columns - renamable or columns)
    role = "is now its `meter`" if column == _meter(params.datasets[name]) else "is not its `unit`"
    rename = f"If the column was only renamed, run `dplib relate-units {name} --same`. "
    raise InputError(
        f"{name} has units that were erased by their ids in {column!r}, which {role}, so their "
        f"data would be read again. {rename * (column in renamable)}Go back to that `unit`, or "
        "else see to it that no export has those units any more, and run "
        f"`dplib erase {name} --waive {shlex.quote(column)}`"
    )


def follow_rename(params: Params, name: str) -> list[str]:
    """Apply the ids of the data set's earlier columns to its `unit`, and return those columns."""
    dataset, erasures = params.dataset(name), open_erasures()
    if columns := _renamable(erasures, params, name):
        # The list cannot be changed back, so the ledger has to accept the rename first.
        open_ledger(params).dry_run().relate_units(account_of(params, name), same=True)
        _add_columns(erasures, params, _notes("renamed", name, dataset), columns)
        if not dataset.public:
            shared = columns | _columns(erasures, [f"renamed {_EVERYWHERE} {c}" for c in columns])
            _add_columns(erasures, params, [f"renamed {column_label(dataset)}"], shared)
    return sorted(columns)


def waive_column(params: Params, name: str, column: str) -> None:
    """Let a data set be read by its present `unit`, without the list for an earlier column."""
    dataset, erasures = params.dataset(name), open_erasures()
    if fold(column) not in _other_columns(erasures, params, name):
        raise InputError(f"no list for that column keeps {name} from being read; omit --waive")
    labels = _notes("waived", name, dataset) + _ever_waived(name, dataset)
    _add_columns(erasures, params, labels, [fold(column)])


def _other_columns(erasures: ErasureList, params: Params, name: str) -> set[str]:
    """The columns by which this data's units were erased, and whose ids it cannot apply."""
    dataset = params.datasets[name]
    by_name, by_path = (_columns(erasures, [place]) for place in _places(name, dataset))
    # Another data set may read the same files by another column, and has its own list.
    theirs = {_unit(each) for each in params.datasets.values() if each.path == dataset.path}
    columns = by_name | (by_path - theirs)
    if meter := _meter(dataset):
        everywhere = listed_under(erasures, _labels_everywhere(erasures, meter), dataset)
        if meter in by_path or (everywhere and not dataset.public):
            columns.add(meter)
    settled = _notes("renamed", name, dataset) + _notes("waived", name, dataset)
    return columns - {_unit(dataset)} - _columns(erasures, settled)


def _renamable(erasures: ErasureList, params: Params, name: str) -> set[str]:
    """Those of the other columns that are not known to hold other ids than `unit` does."""
    dataset = params.datasets[name]
    different = {_meter(dataset), *_columns(erasures, _ever_waived(name, dataset))}
    return _other_columns(erasures, params, name) - different if dataset.unit else set()


def _places(name: str, dataset: BaseDataset) -> list[str]:
    """A data set stays on the list under a new name or a new path, though not under both."""
    return [f"name {name}", f"path {dataset.path}"]


def _notes(verb: str, name: str, dataset: BaseDataset) -> list[str]:
    return [f"{verb} {label}" for label in own_labels(name, dataset)]


def _ever_waived(name: str, dataset: BaseDataset) -> list[str]:
    return [f"ever waived {place}" for place in _places(name, dataset)]


def _unit(dataset: BaseDataset) -> str:
    return fold(dataset.unit or "")


def _meter(dataset: BaseDataset) -> str:
    return fold(getattr(dataset, "meter", None) or "")


def _columns(erasures: ErasureList, labels: Collection[str]) -> set[str]:
    wanted = {keyed_hash(key, label) for key in erasures.keys for label in labels}
    return {column for label, column in erasures.columns if label in wanted}


def _add_columns(
    erasures: ErasureList, params: Params, labels: Collection[str], columns: Collection[str]
) -> None:
    key = min(erasures.keys)
    pairs = frozenset((keyed_hash(key, label), column) for label in labels for column in columns)
    added = ErasureList(frozenset([key]), columns=pairs)
    add_erasures(open_ledger(params), read_stamp().scope, added)


def listed_under(
    erasures: ErasureList, labels: Collection[str], dataset: BaseDataset
) -> ErasedUnits:
    """The units that are listed under any of the labels, matched as the data set matches ids."""
    hashes = {}
    for key in erasures.keys:
        wanted = {keyed_hash(key, label) for label in labels}
        hashes[key] = [id for label, id in erasures.entries if label in wanted]
    return ErasedUnits(hashes, is_exact=dataset.similar_ids == "different")
