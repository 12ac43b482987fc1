"""Which units a workspace's data sets are read without.

The list and its key are in the ledger, which every clone and worker shares and git never sees.
dplib.json has only a random id of the last request, so that a ledger without the list is refused.
"""

from collections.abc import Collection
from contextlib import suppress

from dplib.data.erased import ErasedUnits, keyed_hash
from dplib.errors import InputError
from dplib.ledger.erasures import ErasureList, read_erasures
from dplib.params.datasets import BaseDataset
from dplib.params.fields import fold
from dplib.params.loading import Params
from dplib.workspace.ledgers import earlier_ledgers, named_ledger, read_note
from dplib.workspace.stamp import STAMP, read_stamp


def erased_units(params: Params, name: str) -> ErasedUnits:
    """The units that were erased from a data set. Pass them to `leaving_out`."""
    dataset = params.dataset(name)
    if not dataset.unit:
        return ErasedUnits({})
    return listed_under(open_erasures(), labels_of(name, dataset), dataset)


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


def labels_of(name: str, dataset: BaseDataset) -> list[str]:
    """All the labels that apply to a data set. Public records with the same ids are strangers'."""
    return own_labels(name, dataset) + [column_label(dataset)] * (not dataset.public)


def own_labels(name: str, dataset: BaseDataset) -> list[str]:
    """A data set stays on the list under a new name or a new path, though not under both."""
    return [f"name {name}", f"path {dataset.path} {fold(dataset.unit or '')}"]


def column_label(dataset: BaseDataset) -> str:
    """Stands for every private data set, present or future, whose `unit` has the same name."""
    return f"column {fold(dataset.unit or '')}"


def listed_under(
    erasures: ErasureList, labels: Collection[str], dataset: BaseDataset
) -> ErasedUnits:
    """The units that are listed under any of the labels, matched as the data set matches ids."""
    hashes = {}
    for key in erasures.keys:
        wanted = {keyed_hash(key, label) for label in labels}
        hashes[key] = [id for label, id in erasures.entries if label in wanted]
    return ErasedUnits(hashes, is_exact=dataset.similar_ids == "different")
