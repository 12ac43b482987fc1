"""Read files of texts into one table of records, and hash the passages that identify them."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl

from dplib.data.groups import group_column
from dplib.data.identity import is_beyond_chance, lowest_hashes, runs, whole, without_boilerplate
from dplib.data.ids import Roster
from dplib.data.io.evidence import FormatEvidence
from dplib.data.io.files import find_files
from dplib.data.io.frames import Data, Tables, find_tables
from dplib.data.io.numbers import note_separator
from dplib.data.io.reader import NO_UNIT, FileRecords, open_tables
from dplib.data.io.table import (
    MAX_CELL_CHARACTERS,
    CellError,
    ColumnSpec,
    Dialect,
    Row,
    Table,
    as_text,
    headerless_columns,
    loose_text,
)
from dplib.data.quality import TEXT_COUNTS
from dplib.data.records import RecordReader, content_columns
from dplib.data.schema import ColumnSchema, label_column, validate_records
from dplib.data.text.config import TextDataset, TextFormat
from dplib.errors import InputError
from dplib.params.datasets import fold_label, label_index

_DISTINCTIVE_CHARACTERS = 60  # unrelated people write shorter texts alike


class TextReader(RecordReader[TextDataset]):
    """Gives `input_0` and so on, and `target` or `label`; see docs/reference/text-data.md."""

    quality = TEXT_COUNTS

    def read_files(
        self, dataset: TextDataset, key: str, counts: Counter[str], roster: Roster
    ) -> pl.DataFrame:
        path = getattr(dataset, key)
        unit, groups = (None, ()) if key == "public_path" else (dataset.unit, dataset.inline_groups)
        wanted = _wanted_answered(dataset, unit=unit).plus("group", groups)
        table = _read_columns(find_files(path, f"`{key}`"), wanted, dataset, counts, roster)
        if table.is_empty():
            raise InputError(f"{path}: every record has an empty text or label. Check the columns.")
        return table

    def read_public(self, dataset: TextDataset, path: str, table: pl.DataFrame) -> pl.DataFrame:
        def read(file: Path, authors: str | None) -> pl.DataFrame:
            wanted = _wanted_answered(dataset, group=authors)  # as a group, which may be empty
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
        names = [f"input_{i}" for i in range(len(dataset.input))]
        content = {name: _text(name, names if dataset.partial_inputs else []) for name in names}
        if dataset.label:
            content["label"] = label_column(dataset.classes)
        else:
            content["target"] = _text("target", [])
        validate_records(table, content, bool(dataset.unit))

    def content_hashes(
        self, dataset: TextDataset, rows: pl.DataFrame, has_units: bool, most: int | None
    ) -> Iterator[str]:
        """A long text is hashed alone.

        A short one is hashed together with the rest of its record, with its unit's other texts,
        with its neighbours, or with all the texts.
        """
        names, own = _text_names(rows), _folded(rows)
        columns = [own[name].to_list() for name in names]
        record = pl.concat_str(names, separator="\n")
        # A stock question with its stock answer is common, but not from one and the same author.
        signed = pl.concat_str("unit", record, separator="\n") if has_units else record
        usual = record.is_in(without_boilerplate(own.select(record).to_series().to_list()))
        short = ([text for text in texts if not _is_distinctive(text)] for texts in columns)
        passages = {
            "text": chain(*map(without_boilerplate, columns)),
            "record": own.filter(usual).select(signed).to_series(),
            "unit": _by_author(own, record) if has_units else [],
            "run": chain(*map(runs, short)),
            "all": chain(*map(whole, columns)),
        }
        for kind, found in passages.items():
            yield from lowest_hashes(kind, filter(_is_distinctive, found), most)

    def possible_hashes(self, dataset: TextDataset, rows: pl.DataFrame) -> Iterator[str]:
        yield from self.content_hashes(dataset, rows, True, None)
        folded = _folded(rows)
        for columns in (names := _text_names(rows), *([name] for name in names)):
            is_first = folded.select(pl.struct(columns).is_first_distinct()).to_series()
            yield from self.content_hashes(dataset, rows.filter(is_first), True, None)

    def shares_too_many(self, public: pl.DataFrame, private: pl.DataFrame) -> bool:
        public, private = _folded(public), _folded(private)
        known = chain(*(private[name] for name in _text_names(private)))
        offered = set(_longest_texts(public))
        return is_beyond_chance(offered, known, _longest_texts(private), private["unit"])


READER = TextReader()


def read_inputs(data: Data, format: TextFormat) -> pl.DataFrame:
    """Read `input_0` and so on, with a row for every record, in file order."""
    files = find_tables(data, "the file's name")
    return _read_columns(files, text_columns(format), format, Counter())


def _wanted_answered(dataset: TextDataset, **others: str | None) -> ColumnSpec:
    spec = text_columns(dataset, target=dataset.target, label=dataset.label, **others)
    return replace(spec, other_classes=dataset.other_classes)


def _text(name: str, others: list[str]) -> ColumnSchema:
    """A text may be empty only where one of the `others` is not."""
    is_filled = pl.any_horizontal(pl.col(each) != "" for each in (name, *others))
    length = pl.col(name).str.len_chars()
    rules = {"not_empty": is_filled, "not_too_long": length <= MAX_CELL_CHARACTERS}
    return ColumnSchema(pl.String, rules)


def _read_columns(
    files: Tables,
    wanted: ColumnSpec,
    format: TextFormat,
    counts: Counter[str],
    roster: Roster | None = None,
) -> pl.DataFrame:
    schema, evidence = {}, FormatEvidence()
    label_type = pl.Float64 if format.numbers else pl.Int64
    for position, (key, column) in enumerate(wanted.columns):
        name = {"input": f"input_{position}", "group": group_column(column)}.get(key, key)
        schema[name] = label_type if key == "label" else pl.String
    records: list[list[Any]] = []
    found: Counter[str] = Counter()
    dialect = Dialect(format.encoding, format.quoted, format.decimal)
    for table in open_tables(files, wanted, dialect, found):
        before = found["records"] + found["unowned_rows"]
        rows: Iterable[Row] = table.rows()
        if roster and "unit" in wanted.keys:
            rows = FileRecords(table, [*rows]).owned(roster, found).rows
        if format.numbers and "label" in wanted.keys:
            rows = _with_amounts(FileRecords(table, [*rows]), format, evidence, found)
        records += _clean_rows(rows, table, format, found)
        if found["records"] + found["unowned_rows"] == before and not table.other_rows:
            raise InputError(f"{table.file}: has no records. Export it again, or remove it.")
    if (settled := evidence.settle(format)) != format:
        return _read_columns(files, wanted, settled, counts, roster)
    counts.update(found)
    return pl.DataFrame(records, schema, orient="row")


def _with_amounts(
    records: FileRecords, format: TextFormat, evidence: FormatEvidence, counts: Counter[str]
) -> list[Row]:
    """The rows with each label as a float or None. Only training moves it into its range."""
    if not records.rows:
        return []
    note_separator(records.table.separator, records.table.text, records.file, evidence)
    at, [ends] = records.spec.keys.index("label"), format.numbers.values()
    labels = records.numbers(at, format.decimal, evidence)
    counts["clamped_numbers"] += int((~labels.is_between(*ends)).sum())
    return [
        (number, [*cells[:at], label, *cells[at + 1 :]])
        for (number, cells), label in zip(records.rows, labels, strict=True)
    ]


def text_columns(format: TextFormat, **others: str | None) -> ColumnSpec:
    """The inputs, and then the column of each other key."""
    inputs = (("input", column) for column in format.input)
    named = ((key, column) for key, column in others.items() if column)
    answers = () if others else (format.label, format.target)
    headerless = headerless_columns(format.columns, *answers)
    return ColumnSpec((*inputs, *named), headerless, where=format.where)


def _clean_rows(
    rows: Iterable[Row], table: Table, format: TextFormat, counts: Counter[str]
) -> Iterator[list[Any]]:
    spec, classes = table.spec, label_index(format.classes or ())
    keys, skips_others = spec.keys, spec.other_classes == "skip"
    may_skip = set(keys) != {"input"}  # else the answers would not line up with the records
    for number, row in rows:
        for cells in _one_for_each_reference(row, keys):
            counts["records"] += 1
            record: list[Any] = []
            remedies: dict[str, list[str]] = {}
            try:
                has_some = format.partial_inputs and any(
                    map(loose_text, cells[: len(format.input)])
                )
                for key, cell in zip(keys, cells, strict=True):
                    text = as_text(cell)
                    if not text and key != "group" and not (key == "input" and has_some):
                        if key != "unit" and may_skip and format.empty == "skip":
                            counts["empty_records"] += 1
                            break
                        remedies = {"empty": ["skip"]} if key != "unit" and may_skip else {}
                        raise CellError(_explain_emptiness(key, may_skip))
                    if key == "label" and format.numbers:
                        record.append(cell)
                        continue
                    if key == "label" and skips_others and fold_label(text) not in classes:
                        counts["other_classes"] += 1
                        break
                    record.append(_interpret(key, text, classes))
                else:
                    yield record
            except CellError as error:
                column = spec.columns[len(record)][1]
                place = f"{table.file}, {table.counted_in} {number}, column {column!r}"
                raise InputError(f"{place}: {error}", remedies) from None


def _one_for_each_reference(row: list[Any], keys: list[str]) -> list[list[Any]]:
    if "target" not in keys or not isinstance(row[at := keys.index("target")], list):
        return [row]
    return [[*row[:at], reference, *row[at + 1 :]] for reference in row[at] or [None]]


def _interpret(key: str, text: str, classes: dict[str, int]) -> str | int:
    if key == "label":
        if (index := classes.get(fold_label(text))) is None:
            raise CellError("the label is not one of `classes`. Correct it, or declare it there.")
        return index
    # An accent may be typed as one character or as two, and the group is the same.
    return unicodedata.normalize("NFC", text) if key == "group" else text


def _explain_emptiness(key: str, may_skip: bool) -> str:
    if key == "unit":
        return NO_UNIT
    if not may_skip:
        return "the input is empty. Each record gets an answer: fill it in, or remove the record."
    return f"the {key} is empty. Fill it in, or set `empty: skip` to leave such records out."


def _longest_texts(records: pl.DataFrame) -> pl.Series:
    """One text stands for its record, since another data set may read other columns of it."""
    rows = records.select(_text_names(records)).iter_rows()
    return pl.Series([max(row, key=len) for row in rows])


def _is_distinctive(text: str) -> bool:
    return len(text) >= _DISTINCTIVE_CHARACTERS


def _by_author(table: pl.DataFrame, record: pl.Expr) -> list[str]:
    authors = table.group_by("unit").agg(texts=record.unique().sort().str.join("\n"))
    return [f"{unit}\n{texts}" for unit, texts in authors.iter_rows() if _is_distinctive(texts)]


def _text_names(table: pl.DataFrame) -> list[str]:
    return [name for name in content_columns(table) if name != "label"]


def _folded(table: pl.DataFrame) -> pl.DataFrame:
    """The table without what another export may change in its texts: case and spacing."""
    return table.with_columns(
        pl.col(_text_names(table)).str.to_lowercase().str.replace_all(r"\s+", " ")
    )
