"""Hold records out so that no unit changes another's side, and fingerprint what is trained on."""

from hashlib import sha256

import polars as pl

from dplib.data.records.table import comparable, content_columns, input_columns, joined
from dplib.data.splits import is_held_out
from dplib.data.table.config import TableDataset
from dplib.errors import InputError
from dplib.params.datasets import HashSplit, RecordDataset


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
    """Each record's side: that of its file or else by a hash of its unit's id, or of its input."""
    if not table["side"].has_nulls():
        return table["side"]
    keys = split_keys(table, dataset)
    hashed = ["test" if is_held_out(key, dataset.split) else "train" for key in keys]
    return table["side"].fill_null(pl.Series(hashed))


def split_keys(table: pl.DataFrame, dataset: RecordDataset) -> pl.Series:
    """Records with one key stay on one side."""
    if is_split_by_cells(dataset):
        return table["unit"].str.replace(r"-\d+$", "")  # the hash, without the copy's number
    return table["unit"] if dataset.unit else joined(table, input_columns(table))


def is_split_by_cells(dataset: RecordDataset) -> bool:
    """Categories alone tell few rows apart, so such a row is named by a hash of all its cells."""
    is_coarse = isinstance(dataset, TableDataset) and not dataset.numbers
    return is_coarse and not (dataset.unit or dataset.test_path)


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
