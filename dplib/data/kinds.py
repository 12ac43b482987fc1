"""The kinds of data set. This is the only list of them.

Each package has three modules, which are imported only when they are needed: `config` with the
settings class `SETTINGS`, `reader` with a `READER` and, if the kind has files, `propose` with a
`PROPOSER`.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from dplib.errors import InputError
from dplib.params.datasets import BaseDataset
from dplib.params.fields import parse, suggest

if TYPE_CHECKING:
    from dplib.data.base import Reader
    from dplib.data.proposal.draft import Proposer


KINDS = {
    "series": "dplib.data.series",
    "text": "dplib.data.text",
    "table": "dplib.data.table",
    "images": "dplib.data.images",
    "two_patch": "dplib.data.two_patch",
}


def settings_class(kind: str) -> type[BaseDataset]:
    """The class that parses an entry of `datasets` with this `kind`."""
    return import_module(f"{_package(kind)}.config").SETTINGS


def parse_dataset(given: dict[str, Any], source: str) -> BaseDataset:
    """One entry of `datasets`, whose `kind` is known to be sound."""
    return parse(settings_class(given["kind"]), given, source)


def reader_of(dataset: BaseDataset) -> "Reader[Any]":
    """The reader of the data set's kind."""
    return import_module(f"{_package(dataset.kind)}.reader").READER


def proposers() -> "dict[str, Proposer]":
    """The proposer of each kind that `dplib init --data` can read."""
    modules = {kind: f"{package}.propose" for kind, package in KINDS.items()}
    return {kind: import_module(name).PROPOSER for kind, name in modules.items() if find_spec(name)}


def _package(kind: str) -> str:
    if kind not in KINDS:
        raise InputError(f"there is no kind {kind!r}; {suggest(kind, [*KINDS])}")
    return KINDS[kind]
