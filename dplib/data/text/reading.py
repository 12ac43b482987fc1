"""Read a data set's files into one table of records."""

from collections import Counter
from hashlib import sha256
from pathlib import Path

import polars as pl

from dplib.data.files import find_files
from dplib.data.quality import TextQuality
from dplib.data.text.columns import Wanted
from dplib.data.text.records import scan_records
from dplib.data.text.splits import assign_sides
from dplib.data.text.table import RECORD_PREFIX, content_columns, input_columns, joined
from dplib.errors import InputError
from dplib.params.datasets import TextDataset, TextFormat


def read_text(dataset: TextDataset) -> tuple[pl.DataFrame, TextQuality]:
    """Read the files of `path`, `test_path` and `public_path` by the rules in docs/data.md.

    The table has a row for each record, in file order: `side` (null where `split_text` is to
    decide), `unit`, `input_0` and so on, `target` or `label` and, if asked for, `group`. Adding
    or removing a record never changes the set of the others' units.
    """
    counts: Counter[str] = Counter()
    sides = {
        "path": "train" if dataset.test_path else None,
        "test_path": "test",
        "public_path": "public",
    }
    table = pl.concat(
        _read_side(dataset, key, side, counts)
        for key, side in sides.items()
        if getattr(dataset, key)
    )
    return table, TextQuality(**counts, **_count_overlaps(table, dataset))


def read_inputs(path: str | Path, format: TextFormat) -> pl.DataFrame:
    """Read `input_0` and so on, with a row for every record, in file order."""
    return _read_columns(find_files(path, "the file's name"), Wanted.of(format), format, Counter())


def read_public(dataset: TextDataset, path: str) -> pl.DataFrame:
    """Read files that `read_text` took as public again, with any authors that they name."""

    def read(file: Path, authors: str | None) -> pl.DataFrame:
        # As a group, which may be empty.
        wanted = Wanted.of(dataset, target=dataset.target, label=dataset.label, group=authors)
        return _read_columns([file], wanted, dataset, Counter())

    tables = []
    for file in find_files(path):
        try:
            tables.append(read(file, dataset.unit))
        except InputError:  # the file has no such column
            tables.append(read(file, None))
    table = pl.concat([pl.DataFrame(schema={"group": pl.String}), *tables], how="diagonal")
    return table.with_columns(unit=pl.col("group").fill_null("")).drop("group")


def _read_side(
    dataset: TextDataset, key: str, side: str | None, counts: Counter[str]
) -> pl.DataFrame:
    path = getattr(dataset, key)
    # Public records protect nobody, and often come from elsewhere, without these columns.
    unit, group = (None, None) if side == "public" else (dataset.unit, dataset.group)
    wanted = Wanted.of(dataset, target=dataset.target, label=dataset.label, unit=unit, group=group)
    table = _read_columns(find_files(path, f"`{key}`"), wanted, dataset, counts)
    if table.is_empty():
        raise InputError(f"{path}: every record has an empty text or label. Check the columns.")
    content = content_columns(table)
    counts["repeated_records"] += table.height - table.n_unique(
        [*content, "unit"] if unit else content
    )
    if not group:
        table = table.with_columns(group=pl.lit(""))
    if not unit:
        table = _name_by_content(table)
    kept = ["unit", *content, "group"] if dataset.group else ["unit", *content]
    return table.select(pl.lit(side, pl.String).alias("side"), *kept)


def _read_columns(
    files: list[Path], wanted: Wanted, format: TextFormat, counts: Counter[str]
) -> pl.DataFrame:
    schema = {
        f"input_{i}" if key == "input" else key: pl.Int64 if key == "label" else pl.String
        for i, key in enumerate(wanted.keys)
    }
    return pl.DataFrame([*scan_records(files, wanted, format, counts)], schema, orient="row")


def _name_by_content(table: pl.DataFrame) -> pl.DataFrame:
    contents = table.select(joined(content_columns(table))).to_series()
    hashes = pl.Series([sha256(content.encode()).hexdigest()[:32] for content in contents])
    # Copies are numbered by group, so that the order of the rows does not pair names and groups.
    occurrence = pl.col("group").rank("ordinal").over("unit")
    name = pl.format("{}{}-{}", pl.lit(RECORD_PREFIX), "unit", occurrence)
    return table.with_columns(unit=hashes).with_columns(unit=name)


def _count_overlaps(table: pl.DataFrame, dataset: TextDataset) -> dict[str, int]:
    sides = assign_sides(table, dataset)
    train, test, public = (table.filter(sides == side) for side in ("train", "test", "public"))
    own = table.filter(pl.col("side").is_null() | (pl.col("side") == "train"))

    def shared(columns: list[str]) -> int:
        return train.join(test, on=columns, how="semi").select(columns).unique().height

    return {
        "shared_authors": shared(["unit"]) if dataset.unit else 0,
        "shared_inputs": shared(input_columns(table)),
        "public_overlap": public.join(own, on=content_columns(table), how="semi").height,
    }
