"""What the stages ask of a data set, whatever its kind."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import polars as pl

from dplib.data.io.parts import in_parts
from dplib.params.datasets import BaseDataset

Dataset = TypeVar("Dataset", bound=BaseDataset)


class Ingested(NamedTuple):
    """What is known of a table that was stored."""

    quality: dict[str, int]
    marks: list[str]
    public_marks: set[str]  # apart from the others, which tie data sets to one budget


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

    def open(self, file: Path, cache: Path) -> Any:
        """Open one split's file as the workloads take it. Derived files may go into `cache`."""
        return pl.read_parquet(file)

    def shares_too_many(self, public: pl.DataFrame, private: pl.DataFrame) -> bool:
        """Whether two tables of this kind share more unmarked records than strangers would."""
        return False

    def store(self, dataset: Dataset, file: Path) -> Ingested:
        """Ingest into a Parquet file. A kind whose tables outgrow memory does this in parts."""
        table, quality = self.ingest(dataset)
        path = dataset.public_path
        public_marks = self.public_marks(dataset, path, table) if path else set()
        table.write_parquet(file)
        return Ingested(quality, self.marks(dataset, table), public_marks)

    def store_splits(self, dataset: Dataset, file: Path, folder: Path) -> dict[str, str]:
        """Split a stored table into a Parquet file for each side, and return their digests."""
        splits = self.split(dataset, pl.read_parquet(file))
        for side, part in splits.items():
            part.write_parquet(folder / f"{side}.parquet")
        digests = {side: self.digest(part) for side, part in splits.items()}
        return with_group_digest(digests, dataset, splits.values())


def with_group_digest(
    digests: dict[str, str], dataset: BaseDataset, splits: Iterable[pl.DataFrame | pl.LazyFrame]
) -> dict[str, str]:
    """Groups have a digest of their own, since they decide the evaluation and not the training."""
    if not dataset.groups:
        return digests
    sha = sha256()
    for side in splits:
        for number, part in enumerate(in_parts(side.select("^group:.*$"))):
            sha.update(part.write_csv(include_header=not number).encode())
    return digests | {"groups": sha.hexdigest()}
