"""A data set that cannot be read holds back only the experiments that could share its budget.

`dvc repro` ends at the first stage that fails. So where other experiments can go on, the stages of
these ones leave a note in place of their results, and the last stage fails.
"""

import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from dplib.errors import InputError
from dplib.files import read_json, write_json
from dplib.params.loading import Params
from dplib.workspace.paths import out

NOTE = "unreadable.json"


def why_unreadable(folder: Path) -> str | None:
    """The note that a stage has left in its folder in place of results, if it has."""
    return read_json(folder / NOTE) if (folder / NOTE).is_file() else None


def why_held_back(name: str) -> str | None:
    """The reason why an experiment waits for an unreadable data set, if it does."""
    return why_unreadable(out("fingerprint", name))


def unreadable_datasets(params: Params) -> dict[str, str]:
    """The data sets that the last `ingest` or `validate` refused, each with the cause."""
    return {n: why for n in params.datasets if (why := why_unreadable(out("validate", n)))}


@contextmanager
def noting_refusal(params: Params, name: str, folder: Path) -> Iterator[None]:
    """Turn the refusal of a data set into a note in `folder`, if any experiment reads another."""
    try:
        yield
    except InputError as error:
        paths = {params.datasets[each.dataset].path for each in params.experiments.values()}
        if paths == {params.datasets[name].path}:
            raise
        print(f"error: {error}", file=sys.stderr)
        shutil.rmtree(folder)  # it may have half a table
        write_json(folder / NOTE, str(error))


def file_hashes_of(params: Params, name: str) -> list[str]:
    """The part of a data set's identity that is known without reading its records."""
    from dplib.data.identity import file_hashes

    with suppress(InputError):
        return file_hashes(params.datasets[name].path)
    return []


def held_back(
    params: Params, unreadable: Mapping[str, str], found: Callable[[str], list[str]] | None = None
) -> dict[str, str]:
    """The experiments that must wait for an unreadable data set, each with the reason."""
    if not unreadable:
        return {}
    from dplib.workspace.accounts import account_of, ingested_identifiers  # which loads polars
    from dplib.workspace.ledgers import open_ledger

    found = found or ingested_identifiers
    ledger, held = open_ledger(params, found), {}
    for other, cause in unreadable.items():
        account = account_of(params, other, found)
        for name, experiment in params.experiments.items():
            dataset = params.datasets[experiment.dataset]
            if experiment.dataset == other:
                held[name] = f"its data set {other} cannot be read: {cause}"
            elif ledger.are_tied(account, account_of(params, experiment.dataset, found)):
                held.setdefault(name, f"it shares a budget with {other}, which cannot be read")
            elif dataset.public_path and account.budget:
                why = f"its public records have to be compared with {other}, which cannot be read"
                held.setdefault(name, why)
    return held
