"""What the stages ask of a data set, whatever its kind."""

from abc import ABC, abstractmethod
from importlib import import_module
from typing import Any, Generic, TypeVar

import polars as pl

from dplib.params.datasets import BaseDataset

Dataset = TypeVar("Dataset", bound=BaseDataset)

# Each module has a `READER`. Only the one that is needed is loaded, with its libraries.
_MODULES = {
    "series": "dplib.data.series_reader",
    "text": "dplib.data.text",
    "table": "dplib.data.table",
    "images": "dplib.data.images",
    "two_patch": "dplib.data.two_patch",
}


class Reader(ABC, Generic[Dataset]):
    """Turns one kind of data set into a table, and that table into sides."""

    @abstractmethod
    def ingest(self, dataset: Dataset) -> tuple[pl.DataFrame, dict[str, int]]:
        """The table, with "public" in `side` for the rows of `public_path`, and quality counts."""

    @abstractmethod
    def inspect(self, dataset: Dataset, path: str | None) -> dict[str, Any]:
        """The figures of the data set, or of other files that are read with its keys."""

    @abstractmethod
    def split(self, dataset: Dataset, table: pl.DataFrame) -> dict[str, pl.DataFrame]:
        """Validate an ingested table, and return "train", "test" and any "public"."""

    @abstractmethod
    def digest(self, side: pl.DataFrame) -> str:
        """The SHA-256 of what training sees of a side, which leaves out the groups."""

    @abstractmethod
    def marks(self, dataset: Dataset, table: pl.DataFrame) -> list[str]:
        """A sample of marks for the ledger. One shared mark ties two data sets to one budget."""

    @abstractmethod
    def every_mark(self, dataset: Dataset, rows: pl.DataFrame) -> set[str]:
        """All the marks of these rows and their ids, so that a small part is known again too."""

    @abstractmethod
    def public_marks(self, dataset: Dataset, path: str, table: pl.DataFrame) -> set[str]:
        """Every mark of the files and rows in `path`, the data set's `public_path`."""

    def shares_too_many(self, public: pl.DataFrame, private: pl.DataFrame) -> bool:
        """Whether two tables of this kind share more unmarked records than strangers would."""
        return False


def reader_of(dataset: BaseDataset) -> Reader[Any]:
    """The reader of the data set's kind."""
    return import_module(_MODULES[dataset.kind]).READER
