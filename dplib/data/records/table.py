"""A table of records: its columns, each record's name and split, and the digest of a split.

Beside `side` (the split), `unit` and the groups, a table has its content: the inputs, and then
`label` or `target`. No unit changes the name or the split of another.
"""

from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path

import polars as pl

from dplib.data.base import with_group_digest
from dplib.data.groups import group_columns
from dplib.data.splits import is_held_out
from dplib.errors import InputError
from dplib.params.datasets import HashSplit, RecordDataset

# Starts the name of a record that is its own unit. Ids are trimmed, so none starts with a space.
RECORD_PREFIX = " "


def content_columns(table: pl.DataFrame) -> list[str]:
    """The inputs, then the target or the label."""
    return table.drop("side", "unit", *group_columns(table), strict=False).columns


def input_columns(table: pl.DataFrame) -> list[str]:
    return [name for name in content_columns(table) if name not in ("label", "target")]


def comparable(table: pl.DataFrame) -> pl.DataFrame:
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
    table = comparable(table.select(columns))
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


def split_records(table: pl.DataFrame, dataset: RecordDataset) -> dict[str, pl.DataFrame]:
    """Return "train", "test" and, if there is one, "public", each sorted by unit and content."""
    splits = assign_splits(table, dataset)
    if dataset.public_records:
        keys = split_keys(table, dataset)
        splits = _cut_public(keys, splits, dataset.public_records, dataset.split)
    records = table.drop("side")
    names = ("train", "test", "public") if dataset.has_public else ("train", "test")
    parts = {name: _sorted(records.filter(splits == name)) for name in names}
    for name, change in (("train", "Lower"), ("test", "Raise")):
        if parts[name].is_empty():
            raise InputError(
                f"The split leaves no record to {name} on. {change} `split.test_fraction`, change "
                f"`split.seed`, add {'units' if dataset.unit else 'records'}, or give `test_path`."
            )
    return parts


def assign_splits(table: pl.DataFrame, dataset: RecordDataset) -> pl.Series:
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
    return records[comparable(records).select(pl.arg_sort_by(records.columns)).to_series()]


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
