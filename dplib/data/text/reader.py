"""Read a data set's files into one table of records."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import polars as pl

from dplib.data.groups import group_column
from dplib.data.ids import Roster
from dplib.data.io.columns import ColumnSpec
from dplib.data.io.files import find_files
from dplib.data.io.table import MAX_CELL_CHARACTERS
from dplib.data.quality import TextQuality
from dplib.data.records.reader import RecordReader
from dplib.data.schema import ColumnSchema, label_column, validate_records
from dplib.data.text.config import TextDataset, TextFormat
from dplib.data.text.identity import passage_hashes, shares_too_many_texts
from dplib.data.text.records import scan_records, text_columns
from dplib.errors import InputError


class TextReader(RecordReader[TextDataset]):
    """Gives `input_0` and so on, and `target` or `label`; see docs/reference/text-data.md."""

    quality = TextQuality

    def read_files(
        self, dataset: TextDataset, key: str, counts: Counter[str], roster: Roster
    ) -> pl.DataFrame:
        path = getattr(dataset, key)
        unit, groups = (None, ()) if key == "public_path" else (dataset.unit, dataset.inline_groups)
        wanted = text_columns(dataset, target=dataset.target, label=dataset.label, unit=unit)
        wanted = replace(wanted.plus("group", groups), other_classes=dataset.other_classes)
        table = _read_columns(find_files(path, f"`{key}`"), wanted, dataset, counts, roster)
        if table.is_empty():
            raise InputError(f"{path}: every record has an empty text or label. Check the columns.")
        return table

    def read_public(self, dataset: TextDataset, path: str, table: pl.DataFrame) -> pl.DataFrame:
        def read(file: Path, authors: str | None) -> pl.DataFrame:
            # As a group, which may be empty.
            wanted = text_columns(
                dataset, target=dataset.target, label=dataset.label, group=authors
            )
            wanted = replace(wanted, other_classes=dataset.other_classes)
            records = _read_columns([file], wanted, dataset, Counter())
            if authors:
                return records.rename({group_column(authors): "unit"})
            return records.with_columns(unit=pl.lit(""))

        tables = []
        for file in find_files(path):
            try:
                tables.append(read(file, dataset.unit))
            except InputError:  # the file has no such column
                tables.append(read(file, None))
        return pl.concat(tables)

    def validate(self, dataset: TextDataset, table: pl.DataFrame) -> None:
        content = {f"input_{i}": _text(f"input_{i}") for i in range(len(dataset.input))}
        if dataset.classes:
            content["label"] = label_column(dataset.classes)
        else:
            content["target"] = _text("target")
        validate_records(table, content, bool(dataset.unit))

    def content_hashes(
        self, dataset: TextDataset, rows: pl.DataFrame, has_units: bool, most: int | None
    ) -> Iterable[str]:
        return passage_hashes(rows, has_units, most)

    def shares_too_many(self, public: pl.DataFrame, private: pl.DataFrame) -> bool:
        return shares_too_many_texts(public, private)


READER = TextReader()


def read_inputs(path: str | Path, format: TextFormat) -> pl.DataFrame:
    """Read `input_0` and so on, with a row for every record, in file order."""
    return _read_columns(
        find_files(path, "the file's name"), text_columns(format), format, Counter()
    )


def _text(name: str) -> ColumnSchema:
    length = pl.col(name).str.len_chars()
    rules = {"not_empty": length > 0, "not_too_long": length <= MAX_CELL_CHARACTERS}
    return ColumnSchema(pl.String, rules)


def _read_columns(
    files: list[Path],
    wanted: ColumnSpec,
    format: TextFormat,
    counts: Counter[str],
    roster: Roster | None = None,
) -> pl.DataFrame:
    schema = {}
    for position, (key, column) in enumerate(wanted.columns):
        name = {"input": f"input_{position}", "group": group_column(column)}.get(key, key)
        schema[name] = pl.Int64 if key == "label" else pl.String
    records = scan_records(files, wanted, format, counts, roster or Roster(format))
    return pl.DataFrame([*records], schema, orient="row")
