"""The reader of any data set of separate records. A kind adds how its files are read."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import polars as pl

from dplib.data.base import Ingested, Reader
from dplib.data.groups import group_columns, join_groups, with_no_groups, with_one_spelling
from dplib.data.identity import file_hashes, id_hashes, is_beyond_chance
from dplib.data.ids import Roster
from dplib.data.quality import RecordQuality
from dplib.data.records.identity import HASHES_PER_KIND, record_hashes
from dplib.data.records.table import (
    assign_splits,
    comparable,
    content_columns,
    input_columns,
    joined,
    name_by_content,
    split_records,
    summarize_records,
    write_splits,
)
from dplib.data.splits import part_public
from dplib.params.datasets import RecordDataset

Dataset = TypeVar("Dataset", bound=RecordDataset)

_IS_OWN = pl.col("side").is_null() | (pl.col("side") == "train")


class RecordReader(Reader[Dataset]):
    """Names, splits and hashes the records that `read_files` gives."""

    quality: ClassVar[type[RecordQuality]] = RecordQuality

    @abstractmethod
    def read_files(
        self, dataset: Dataset, key: str, counts: Counter[str], roster: Roster
    ) -> pl.DataFrame:
        """The records under `key`, such as "test_path", in file order, adding to the `counts`.

        The columns are the inputs, `label` or `target`, and any `unit` and `inline_groups`. Those
        of "public_path" have neither: they protect nobody, and often come from elsewhere.
        """

    @abstractmethod
    def validate(self, dataset: Dataset, table: pl.DataFrame) -> None:
        """Refuse a table that `read` could not have made."""

    def is_distinctive(self, rows: pl.DataFrame) -> pl.Series:
        """Which records no stranger would have too, so that each is hashed alone."""
        return pl.repeat(False, rows.height, eager=True)

    def content_hashes(
        self, dataset: Dataset, rows: pl.DataFrame, has_units: bool, most: int | None
    ) -> Iterable[str]:
        """Hashes of the records: all, or at `most` so many of each kind."""
        return record_hashes(rows, self.is_distinctive(rows), has_units, most)

    def read_public(self, dataset: Dataset, path: str, table: pl.DataFrame) -> pl.DataFrame:
        """The records of `path`, the `public_path`, with any ids that can be had for them."""
        return part_public(table)[1]

    def read(self, dataset: Dataset) -> tuple[pl.DataFrame, RecordQuality]:
        """Read `path`, `test_path` and `public_path` into one table, with a row for each record.

        The column `side` has the split, or null where the key `split` is to decide. Adding or
        removing a record never changes the set of the others' units.
        """
        counts: Counter[str] = Counter()
        roster = Roster(dataset)
        read_split = partial(self._read_split, dataset, counts, roster)
        table = read_split("path", "train" if dataset.test_path else None)
        if dataset.test_path:
            table = pl.concat([table, read_split("test_path", "test")])
        roster.check()
        table = join_groups(with_one_spelling(table), dataset, counts, roster)
        if dataset.public_path:
            public = read_split("public_path", "public")
            table = pl.concat([table, with_no_groups(public, dataset.groups)])
        return table, self.quality(**counts, **_count_overlaps(table, dataset))

    def ingest(self, dataset: Dataset, file: Path) -> Ingested:
        (table, quality), path = self.read(dataset), dataset.public_path
        public_hashes = self.public_hashes(dataset, path, table) if path else set()
        table.write_parquet(file)
        figures = summarize_records(table) | quality.as_dict()
        return Ingested(figures, self.identity(dataset, table), public_hashes)

    def inspect(self, dataset: Dataset, path: str | None) -> dict[str, Any]:
        alone = {"path": path, **dict.fromkeys(["test_path", "public_path", "group", "group_path"])}
        table, quality = self.read(dataset.model_copy(update=alone) if path else dataset)
        return summarize_records(table) | quality.as_dict()

    def split(self, dataset: Dataset, file: Path, folder: Path) -> dict[str, str]:
        return write_splits(self.split_table(dataset, pl.read_parquet(file)), dataset, folder)

    def split_table(self, dataset: Dataset, table: pl.DataFrame) -> dict[str, pl.DataFrame]:
        """Validate an ingested table, and return "train", "test" and any "public"."""
        self.validate(dataset, table)
        return split_records(table, dataset)

    def identity(self, dataset: Dataset, table: pl.DataFrame) -> list[str]:
        """A sample of hashes. The test files count too, since figures on them may be published."""
        has_units, own = bool(dataset.unit), table.filter(_IS_OWN)
        hashes = {
            *self.file_hashes(dataset.path, HASHES_PER_KIND),
            *self.content_hashes(dataset, own, has_units, HASHES_PER_KIND),
        }
        if dataset.test_path:
            # By content only, or a shared benchmark's path would tie unrelated runs to ours.
            files, test = self.file_hashes(dataset.test_path, None), table.filter(side="test")
            hashes.update(each for each in files if each.startswith("content:"))
            hashes.update(self.content_hashes(dataset, test, has_units, HASHES_PER_KIND))
        return sorted(hashes)

    def file_hashes(self, path: str, most: int | None) -> list[str]:
        """The path and the hash of each file. A kind with a file for each record keeps `most`."""
        return file_hashes(path)

    def all_hashes(self, dataset: Dataset, rows: pl.DataFrame) -> set[str]:
        hashes = self.content_hashes(dataset, rows, bool(dataset.unit), None)
        return {*hashes, *id_hashes(dataset, rows)}

    def public_hashes(self, dataset: Dataset, path: str, table: pl.DataFrame) -> set[str]:
        """All the hashes of the files and rows in `path`, the data set's `public_path`."""
        public = self.read_public(dataset, path, table)
        unnamed = self.content_hashes(dataset, public, False, None)  # as if there were no `unit`
        return {*self.file_hashes(path, None), *unnamed, *self.all_hashes(dataset, public)}

    def shares_too_many(self, public: pl.DataFrame, private: pl.DataFrame) -> bool:
        columns = [name for name in input_columns(private) if name in public.columns]
        if not columns:
            return False
        offered, known = joined(public, columns), joined(private, columns)
        return is_beyond_chance(set(offered), known, known, private["unit"])

    def _read_split(
        self,
        dataset: Dataset,
        counts: Counter[str],
        roster: Roster,
        key: str,
        name: str | None,
    ) -> pl.DataFrame:
        table = self.read_files(dataset, key, counts, roster)
        content, groups = content_columns(table), group_columns(table)
        counts["repeated_records"] += table.height - comparable(table.drop(groups)).n_unique()
        if "unit" not in table.columns:
            table = name_by_content(table)
        return table.select(pl.lit(name, pl.String).alias("side"), "unit", *content, *groups)


def _count_overlaps(table: pl.DataFrame, dataset: RecordDataset) -> dict[str, int]:
    splits, table = assign_splits(table, dataset), comparable(table)
    train, test, public = (table.filter(splits == name) for name in ("train", "test", "public"))

    def among(rows: pl.DataFrame, others: pl.DataFrame, columns: list[str]) -> pl.DataFrame:
        return rows.join(others, on=columns, how="semi", nulls_equal=True).select(columns)

    return {
        "shared_authors": among(train, test, ["unit"]).unique().height if dataset.unit else 0,
        "shared_inputs": among(train, test, input_columns(table)).unique().height,
        "public_overlap": among(public, table.filter(_IS_OWN), content_columns(table)).height,
    }
