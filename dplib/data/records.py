"""What all data sets of separate records share: names, splits, digests and identity.

Beside `side` (the split), `unit` and the groups, a table has its content: the inputs, and then
`label` or `target`. No unit changes the name or the split of another.
"""

import sys
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import polars as pl

from dplib.data.base import Ingested, Reader, UnitFilter, with_group_digest
from dplib.data.groups import group_columns, join_groups, with_no_groups, with_one_spelling
from dplib.data.hashes import WEAK
from dplib.data.identity import (
    HASHES_PER_KIND,
    file_hashes,
    id_hashes,
    is_beyond_chance,
    lowest_hashes,
    runs,
    whole,
    without_boilerplate,
)
from dplib.data.ids import Roster
from dplib.data.io.files import find_files
from dplib.data.quality import RECORD_COUNTS, all_counts
from dplib.data.splits import is_held_out, part_public
from dplib.errors import InputError
from dplib.params.datasets import HashSplit, RecordDataset

Dataset = TypeVar("Dataset", bound=RecordDataset)

_IS_OWN = pl.col("side").is_null() | (pl.col("side") == "train")
# Starts the name of a record that is its own unit. Ids are trimmed, so none starts with a space.
RECORD_PREFIX = " "


class RecordReader(Reader[Dataset]):
    """Names, splits and hashes the records that `read_files` gives."""

    quality: ClassVar[dict[str, str]] = RECORD_COUNTS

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

    def read(self, dataset: Dataset) -> tuple[pl.DataFrame, dict[str, int]]:
        """Read `path`, `test_path` and `public_path` into one table, with a row for each record.

        The column `side` has the split, or null where the key `split` is to decide. Adding or
        removing a record never changes the set of the others' units.
        """
        counts: Counter[str] = Counter()
        roster = Roster(dataset)

        def read_split(key: str, name: str | None) -> pl.DataFrame:
            rows = self.read_files(dataset, key, counts, roster)
            content, groups = content_columns(rows), group_columns(rows)
            counts["repeated_records"] += rows.height - _comparable(rows.drop(groups)).n_unique()
            if "unit" not in rows.columns:
                rows = name_by_content(rows)
            return rows.select(pl.lit(name, pl.String).alias("side"), "unit", *content, *groups)

        table = read_split("path", "train" if dataset.test_path else None)
        if dataset.test_path:
            table = pl.concat([table, read_split("test_path", "test")])
        roster.check()
        table = join_groups(with_one_spelling(table), dataset, counts, roster)
        if dataset.public_path:
            public = read_split("public_path", "public")
            table = pl.concat([table, with_no_groups(public, dataset.groups)])
        return table, all_counts(self.quality, {**counts, **_count_overlaps(table, dataset)})

    def ingest(self, dataset: Dataset, file: Path) -> Ingested:
        (table, quality), path = self.read(dataset), dataset.public_path
        public_hashes = self.public_hashes(dataset, path, table) if path else set()
        table.write_parquet(file)
        figures = summarize_records(table) | quality
        return Ingested(figures, self.identity(dataset, table), public_hashes)

    def inspect(self, dataset: Dataset, path: str | None) -> dict[str, Any]:
        alone = {"path": path, **dict.fromkeys(["test_path", "public_path", "group", "group_path"])}
        table, quality = self.read(dataset.model_copy(update=alone) if path else dataset)
        return summarize_records(table) | quality

    def read_whole(self, dataset: Dataset) -> tuple[pl.DataFrame, Counter[str]]:
        """The ids only group records for the intervals, so a file without them is read too."""
        counts: Counter[str] = Counter()
        roster = Roster(dataset)
        try:
            rows = self.read_to_score(dataset, counts, roster)
            roster.check()
        except InputError as error:
            if not dataset.unit:
                raise
            found = self.read_whole(dataset.model_copy(update={"unit": None}))
            print(f"warning: each record counts as its own unit, since {error}", file=sys.stderr)
            return found
        if rows.is_empty():
            raise InputError(f"{dataset.path}: has no record with one of the declared classes.")
        return rows if "unit" in rows.columns else name_by_content(rows), counts

    def read_to_score(self, dataset: Dataset, counts: Counter[str], roster: Roster) -> pl.DataFrame:
        """The records of `path`, read like test records, which need not be fit to be split."""
        find_files(dataset.path, "the file's name")
        as_test = dataset.model_copy(update={"test_path": dataset.path})
        return self.read_files(as_test, "test_path", counts, roster)

    def split(self, dataset: Dataset, file: Path, folder: Path) -> dict[str, str]:
        return write_splits(self.split_table(dataset, pl.read_parquet(file)), dataset, folder)

    def split_table(self, dataset: Dataset, table: pl.DataFrame) -> dict[str, pl.DataFrame]:
        """Validate an ingested table, and return "train", "test" and any "public", sorted."""
        self.validate(dataset, table)
        splits = _assign_splits(table, dataset)
        if dataset.public_records:
            keys = split_keys(table, dataset)
            splits = _cut_public(keys, splits, dataset.public_records, dataset.split)
        records = table.drop("side")
        names = ("train", "test", "public") if dataset.has_public else ("train", "test")
        parts = {name: _sorted(records.filter(splits == name)) for name in names}
        for name, change in (("train", "Lower"), ("test", "Raise")):
            if parts[name].is_empty():
                raise InputError(
                    f"The split leaves no record to {name} on. {change} `split.test_fraction`, "
                    f"change `split.seed`, add {'units' if dataset.unit else 'records'}, or give "
                    "`test_path`."
                )
        return parts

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

    def identity_of_units(self, dataset: Dataset, among: UnitFilter) -> set[str]:
        rows = self.read_files(dataset, "path", Counter(), Roster(dataset))
        if (own := rows.filter(among(rows["unit"]))).is_empty():
            return set()
        # Which hashes are weak depends on the other units too.
        return {each.removeprefix(WEAK) for each in self.possible_hashes(dataset, own)}

    def possible_hashes(self, dataset: Dataset, rows: pl.DataFrame) -> Iterator[str]:
        """The hashes that these rows could have in any table, however often they repeat there."""
        for part in (rows, rows.filter(joined(rows, input_columns(rows)).is_first_distinct())):
            yield from self.content_hashes(dataset, part, True, None)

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


def _count_overlaps(table: pl.DataFrame, dataset: RecordDataset) -> dict[str, int]:
    splits, table = _assign_splits(table, dataset), _comparable(table)
    train, test, public = (table.filter(splits == name) for name in ("train", "test", "public"))

    def among(rows: pl.DataFrame, others: pl.DataFrame, columns: list[str]) -> pl.DataFrame:
        return rows.join(others, on=columns, how="semi", nulls_equal=True).select(columns)

    return {
        "shared_authors": among(train, test, ["unit"]).unique().height if dataset.unit else 0,
        "shared_inputs": among(train, test, input_columns(table)).unique().height,
        "public_overlap": among(public, table.filter(_IS_OWN), content_columns(table)).height,
    }


def content_columns(table: pl.DataFrame) -> list[str]:
    """The inputs, then the target or the label."""
    return table.drop("side", "unit", *group_columns(table), strict=False).columns


def input_columns(table: pl.DataFrame) -> list[str]:
    return [name for name in content_columns(table) if name not in ("label", "target")]


def _comparable(table: pl.DataFrame) -> pl.DataFrame:
    """The table with each array as its hash and each float as its bits, which never vary."""
    columns = []
    for column in table:
        if column.dtype == pl.Array:
            hashes = [sha256(row.tobytes()).hexdigest() for row in column.to_numpy()]
            columns.append(pl.Series(column.name, hashes, pl.String))
        elif column.dtype.is_float():
            bits = (column.to_numpy().astype("<f8") + 0.0).view("<i8")  # which makes -0.0 zero
            columns.append(pl.Series(column.name, bits).set(column.is_null(), None))
    return table.with_columns(columns)


def joined(table: pl.DataFrame, columns: Iterable[str]) -> pl.Series:
    """The cells of each row, each after its length, so that different rows never join alike."""
    table = _comparable(table.select(columns))
    cells = (pl.nth(position).cast(pl.String) for position in range(table.width))
    parts = (pl.format("{}:{}", cell.str.len_bytes(), cell).fill_null("-") for cell in cells)
    return table.select(pl.concat_str(parts)).to_series()


def name_by_content(table: pl.DataFrame) -> pl.DataFrame:
    """Add a `unit` for each record: a hash of its content, and its number among its copies."""
    contents = joined(table, content_columns(table))
    hashes = pl.Series([sha256(content.encode()).hexdigest()[:32] for content in contents])
    # Copies are numbered by group, so that the order of the rows does not pair names and groups.
    number = pl.int_range(1, pl.len() + 1).over("unit", order_by=group_columns(table) or None)
    name = pl.format("{}{}-{}", pl.lit(RECORD_PREFIX), "unit", number)
    return table.with_columns(unit=hashes).with_columns(unit=name)


def summarize_records(table: pl.DataFrame) -> dict[str, int]:
    """The figures by which a user can tell that their files were read as they meant."""
    # Without ids, a record's name is its own only within its split.
    named = table["unit"].filter(~table["unit"].str.starts_with(RECORD_PREFIX))
    return {"units": named.n_unique() + table.height - len(named), "rows": table.height}


def _assign_splits(table: pl.DataFrame, dataset: RecordDataset) -> pl.Series:
    """Each record's split, which its file gives or else a hash of its `split_keys`."""
    if not table["side"].has_nulls():
        return table["side"]
    keys = split_keys(table, dataset)
    hashed = ["test" if is_held_out(key, dataset.split) else "train" for key in keys]
    return table["side"].fill_null(pl.Series(hashed))


def split_keys(table: pl.DataFrame, dataset: RecordDataset) -> pl.Series:
    """What decides each record's split: its unit's id or, without one, its content."""
    if dataset.is_split_by_cells:
        return table["unit"].str.replace(r"-\d+$", "")  # the hash, without the copy's number
    return table["unit"] if dataset.unit else joined(table, input_columns(table))


def write_splits(
    splits: dict[str, pl.DataFrame], dataset: RecordDataset, folder: Path
) -> dict[str, str]:
    """Write a Parquet file for each split, and return the digests."""
    for name, split in splits.items():
        split.write_parquet(folder / f"{name}.parquet")
    digests = {name: digest_records(split, dataset.kind) for name, split in splits.items()}
    return with_group_digest(digests, dataset, splits.values())


def digest_records(table: pl.DataFrame, kind: str) -> str:
    """The SHA-256 of what training sees: units, inputs, and targets or labels."""
    columns = ["unit", *content_columns(table)]
    sha = sha256(f"{kind}:{table.height}:{','.join(columns)}:".encode())
    for record in joined(table, columns):
        sha.update(record.encode())
    return sha.hexdigest()


def _sorted(records: pl.DataFrame) -> pl.DataFrame:
    return records[_comparable(records).select(pl.arg_sort_by(records.columns)).to_series()]


def _cut_public(keys: pl.Series, splits: pl.Series, wanted: int, split: HashSplit) -> pl.Series:
    """Move the training records of the lowest hashes, and the rest of the last one's key."""
    hashes = pl.Series([sha256(f"public:{split.seed}:{key}".encode()).hexdigest() for key in keys])
    trained = splits == "train"
    ranked = hashes.filter(trained).sort()
    if ranked.is_empty():
        return splits
    last = ranked[min(wanted, len(ranked)) - 1]
    if last == ranked[-1]:
        raise InputError("`public_records` leaves no record to train on. Lower it.")
    return splits.clone().set(trained & (hashes <= last), "public")


def record_hashes(
    rows: pl.DataFrame, is_distinctive: pl.Series, has_units: bool, most: int | None
) -> Iterator[str]:
    """Hashes of the records' inputs: all, or at `most` so many of each kind.

    A record that unrelated data sets may have too is never hashed alone, but together with its
    unit's id, with its neighbours, or with all the records.
    """
    inputs = joined(rows, input_columns(rows))
    passages = {
        "record": without_boilerplate(inputs.filter(is_distinctive).to_list()),
        "unit": rows["unit"] + "\n" + inputs if has_units else [],
        "run": runs(inputs.filter(~is_distinctive).to_list()),
        "all": whole(inputs),
    }
    for kind, found in passages.items():
        yield from lowest_hashes(kind, found, most)
