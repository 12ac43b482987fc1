"""What the stages ask of a data set, whatever its kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from hashlib import sha256
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import polars as pl

from dplib.data.io.parts import in_parts
from dplib.params.datasets import BaseDataset

Dataset = TypeVar("Dataset", bound=BaseDataset)
UnitFilter = Callable[[pl.Series], pl.Series]  # says which of some ids are wanted


class Ingested(NamedTuple):
    """What `Reader.ingest` found."""

    quality: dict[str, int]  # the table's size, and how often each rule applied
    # A sample of content hashes. The ledger gives one budget to data sets that share any.
    identity: list[str]
    public_hashes: set[str]  # all the hashes of the files and rows in `public_path`


class Reader(ABC, Generic[Dataset]):
    """Reads one kind of data set. The stages call `ingest`, `split` and `open`, in that order."""

    @abstractmethod
    def ingest(self, dataset: Dataset, file: Path) -> Ingested:
        """Read the data set's files into one Parquet file.

        The rows of `public_path` have "public" in the column `side`.
        """

    @abstractmethod
    def split(self, dataset: Dataset, file: Path, folder: Path) -> dict[str, str]:
        """Validate an ingested file, and write "train", "test" and any "public" into `folder`.

        Returns the SHA-256 of what training sees of each split, and one of all the groups.
        """

    def open(self, file: Path, cache: Path) -> Any:
        """Open one split's file as the workloads take it. Derived files may go into `cache`."""
        return pl.read_parquet(file)

    def read_whole(self, dataset: Dataset) -> tuple[Any, Mapping[str, int]]:
        """All of `path` as one opened split, to be scored, and how often each rule applied."""
        raise NotImplementedError(f"{dataset.kind} data has no files")

    def period(self, dataset: Dataset, split: Any) -> tuple[datetime, datetime] | None:
        """When the readings of an opened split begin and end. Records have no time."""
        return None

    @abstractmethod
    def inspect(self, dataset: Dataset, path: str | None) -> dict[str, Any]:
        """The figures of the data set, or of other files that are read with its keys."""

    @abstractmethod
    def all_hashes(self, dataset: Dataset, rows: pl.DataFrame) -> set[str]:
        """Hash all these rows and their ids, so that even a small part of them is recognized."""

    def identity_of_units(self, dataset: Dataset, among: UnitFilter) -> set[str]:
        """Each hash that `ingest` could take from these units' records in `path`, and no others."""
        raise NotImplementedError(f"{dataset.kind} data has no units")

    def shares_too_many(self, public: pl.DataFrame, private: pl.DataFrame) -> bool:
        """Whether two tables of this kind share more common records than strangers would."""
        return False


def with_group_digest(
    digests: dict[str, str], dataset: BaseDataset, splits: Iterable[pl.DataFrame | pl.LazyFrame]
) -> dict[str, str]:
    """Add a digest of the groups, which decide the evaluation and not the training."""
    if not dataset.groups:
        return digests
    sha = sha256()
    for split in splits:
        for number, part in enumerate(in_parts(split.select("^group:.*$"))):
            sha.update(part.write_csv(include_header=not number).encode())
    return digests | {"groups": sha.hexdigest()}
