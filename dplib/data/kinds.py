"""The kinds of data set. This is the only list of them.

Each package has three modules, which are imported only when they are needed: `config` with the
settings class `SETTINGS`, `reader` with `READER` and, if the kind has files, `propose`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dplib.errors import InputError
from dplib.params.datasets import BaseDataset
from dplib.params.fields import parse, suggest

if TYPE_CHECKING:
    from dplib.data.base import Reader


KINDS = {
    "series": "dplib.data.series",
    "text": "dplib.data.text",
    "images": "dplib.data.images",
    "two_patch": "dplib.data.two_patch",
    "table": "dplib.data.table",
}


def settings_class(kind: str) -> type[BaseDataset]:
    """The class that parses an entry of `datasets` with this `kind`."""
    return import_module(f"{_package(kind)}.config").SETTINGS


def reader_of(dataset: BaseDataset) -> "Reader[Any]":
    """The reader of the data set's kind."""
    return import_module(f"{_package(dataset.kind)}.reader").READER


def _package(kind: str) -> str:
    if kind not in KINDS:
        raise InputError(f"there is no kind {kind!r}; {suggest(kind, [*KINDS])}")
    return KINDS[kind]


def parse_dataset(given: dict[str, Any], source: str) -> BaseDataset:
    """One entry of `datasets`, whose `kind` is known to be sound."""
    return parse(settings_class(given["kind"]), given, source)
