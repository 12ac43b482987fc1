"""The reader of any data set of separate records. A kind adds how its files are read."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar, TypeVar

import polars as pl

from dplib.data.base import Reader
from dplib.data.groups import group_columns, join_groups, with_no_groups, with_one_spelling
from dplib.data.identity import file_marks
from dplib.data.ids.roster import Roster
from dplib.data.overlap import id_marks, is_beyond_chance
from dplib.data.quality import RecordQuality
from dplib.data.records.identity import MARKS_PER_KIND, record_marks
from dplib.data.records.splits import assign_splits, digest_records, split_records
from dplib.data.records.table import (
    comparable,
    content_columns,
    input_columns,
    joined,
    name_by_content,
    summarize_records,
)
from dplib.data.splits import part_public
from dplib.params.datasets import RecordDataset

Dataset = TypeVar("Dataset", bound=RecordDataset)

_IS_OWN = pl.col("side").is_null() | (pl.col("side") == "train")


class RecordReader(Reader[Dataset]):
    """Names, splits, digests and marks the records that `read_files` gives."""

    kind: ClassVar[str]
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
        """Which records no stranger would have too, so that each is marked alone."""
        return pl.repeat(False, rows.height, eager=True)

    def content_marks(
        self, dataset: Dataset, rows: pl.DataFrame, has_units: bool, most: int | None
    ) -> Iterable[str]:
        """Marks of the records: all, or at `most` so many of each kind."""
        return record_marks(rows, self.is_distinctive(rows), has_units, most)

    def read_public(self, dataset: Dataset, path: str, table: pl.DataFrame) -> pl.DataFrame:
        """The records of `path`, the `public_path`, with any ids that can be had for them."""
        return part_public(table)[1]

    def read(self, dataset: Dataset) -> tuple[pl.DataFrame, RecordQuality]:
        """Read `path`, `test_path` and `public_path` into one table, with a row for each record.

        `side` is null where `split` is to decide. Adding or removing a record never changes the
        set of the others' units.
        """
        counts: Counter[str] = Counter()
        roster = Roster(dataset)
        read_side = partial(self._read_side, dataset, counts, roster)
        table = read_side("path", "train" if dataset.test_path else None)
        if dataset.test_path:
            table = pl.concat([table, read_side("test_path", "test")])
        roster.check()
        table = join_groups(with_one_spelling(table), dataset, counts, roster)
        if dataset.public_path:
            public = read_side("public_path", "public")
            table = pl.concat([table, with_no_groups(public, dataset.groups)])
        return table, self.quality(**counts, **_count_overlaps(table, dataset))

    def ingest(self, dataset: Dataset) -> tuple[pl.DataFrame, dict[str, int]]:
        table, quality = self.read(dataset)
        return table, summarize_records(table) | quality.as_dict()

    def inspect(self, dataset: Dataset, path: str | None) -> dict[str, Any]:
        alone = {"path": path, **dict.fromkeys(["test_path", "public_path", "group", "group_path"])}
        return self.ingest(dataset.model_copy(update=alone) if path else dataset)[1]

    def split(self, dataset: Dataset, table: pl.DataFrame) -> dict[str, pl.DataFrame]:
        self.validate(dataset, table)
        return split_records(table, dataset)

    def digest(self, side: pl.DataFrame) -> str:
        return digest_records(side, self.kind)

    def marks(self, dataset: Dataset, table: pl.DataFrame) -> list[str]:
        """The test files count too, since figures about them may be published."""
        has_units, own = bool(dataset.unit), table.filter(_IS_OWN)
        marks = {
            *self.file_marks(dataset.path, MARKS_PER_KIND),
            *self.content_marks(dataset, own, has_units, MARKS_PER_KIND),
        }
        if dataset.test_path:
            # Not by its path, or a shared benchmark would put others' runs into our statements.
            files, test = self.file_marks(dataset.test_path, None), table.filter(side="test")
            marks.update(mark for mark in files if mark.startswith("content:"))
            marks.update(self.content_marks(dataset, test, has_units, MARKS_PER_KIND))
        return sorted(marks)

    def file_marks(self, path: str, most: int | None) -> list[str]:
        """The path and the hash of each file. A kind with a file for each record keeps `most`."""
        return file_marks(path)

    def every_mark(self, dataset: Dataset, rows: pl.DataFrame) -> set[str]:
        marks = self.content_marks(dataset, rows, bool(dataset.unit), None)
        return {*marks, *id_marks(dataset, rows)}

    def public_marks(self, dataset: Dataset, path: str, table: pl.DataFrame) -> set[str]:
        public = self.read_public(dataset, path, table)
        unnamed = self.content_marks(dataset, public, False, None)  # as if there were no `unit`
        return {*self.file_marks(path, None), *unnamed, *self.every_mark(dataset, public)}

    def shares_too_many(self, public: pl.DataFrame, private: pl.DataFrame) -> bool:
        columns = [name for name in input_columns(private) if name in public.columns]
        if not columns:
            return False
        offered, known = joined(public, columns), joined(private, columns)
        return is_beyond_chance(set(offered), known, known, private["unit"])

    def _read_side(
        self, dataset: Dataset, counts: Counter[str], roster: Roster, key: str, side: str | None
    ) -> pl.DataFrame:
        table = self.read_files(dataset, key, counts, roster)
        content, groups = content_columns(table), group_columns(table)
        counts["repeated_records"] += table.height - comparable(table.drop(groups)).n_unique()
        if "unit" not in table.columns:
            table = name_by_content(table)
        return table.select(pl.lit(side, pl.String).alias("side"), "unit", *content, *groups)


def _count_overlaps(table: pl.DataFrame, dataset: RecordDataset) -> dict[str, int]:
    splits, table = assign_splits(table, dataset), comparable(table)
    train, test, public = (table.filter(splits == side) for side in ("train", "test", "public"))

    def among(rows: pl.DataFrame, others: pl.DataFrame, columns: list[str]) -> pl.DataFrame:
        return rows.join(others, on=columns, how="semi", nulls_equal=True).select(columns)

    return {
        "shared_authors": among(train, test, ["unit"]).unique().height if dataset.unit else 0,
        "shared_inputs": among(train, test, input_columns(table)).unique().height,
        "public_overlap": among(public, table.filter(_IS_OWN), content_columns(table)).height,
    }
