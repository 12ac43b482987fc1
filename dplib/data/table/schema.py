"""The contract that a table of numbers and categories must meet before it is trained on."""

import pandera.polars as pa
import polars as pl

from dplib.data.schema import holds, label_column, validate_records
from dplib.data.table.config import TableFormat
from dplib.errors import InputError


def validate_table(table: pl.DataFrame, format: TableFormat) -> None:
    """Refuse a table that the reader could not have made, or that has an empty column."""
    inputs = {
        f"number:{name}": _within(f"number:{name}", pl.Float64, *ends)
        for name, ends in format.numbers.items()
    } | {
        f"category:{name}": _within(f"category:{name}", pl.Int64, 0, len(names) - 1)
        for name, names in format.categories.items()
    }
    validate_records(table, inputs | {"label": label_column(format.classes)}, bool(format.unit))
    for name in inputs:
        if not table[name].count():
            raise InputError(
                f"Column {name.partition(':')[2]!r} has no usable value: all are empty or "
                "undeclared. Correct its entry under `numbers` or `categories`, or remove it."
            )


def _within(name: str, dtype: type[pl.DataType], low: float, high: float) -> pa.Column:
    return pa.Column(dtype, holds("declared", pl.col(name).is_between(low, high)), nullable=True)
