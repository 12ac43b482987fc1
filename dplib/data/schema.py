"""Check a table against a pandera schema without quoting a cell."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import polars as pl

from dplib.data.groups import group_columns
from dplib.errors import InputError

NO_ROWS = "The data has no rows. Check `path`."

Rules = Mapping[str, pl.Expr]  # what must hold in every row, by the name that an error gives it


class ColumnSchema(NamedTuple):
    dtype: pl.DataType | type[pl.DataType]
    rules: Rules = {}  # noqa: RUF012 (it is never changed)
    nullable: bool = False


def enforce(table: pl.DataFrame, columns: Mapping[str, ColumnSchema], rules: Rules) -> None:
    """Refuse a table that is empty, breaks a rule, or has more than these columns and groups."""
    if table.is_empty():
        raise InputError(NO_ROWS)
    groups = dict.fromkeys(group_columns(table), ColumnSchema(pl.String))
    if broken := _broken_rule(table, {**columns, **groups}, rules):
        raise InputError(f"The data breaks its schema: {broken}. Ingest it again.")


def _broken_rule(table: pl.DataFrame, columns: dict[str, ColumnSchema], rules: Rules) -> str | None:
    import pandera.polars as pa  # which is slow to load
    from pandera.config import ValidationDepth, config_context
    from pandera.errors import SchemaError

    def check(name: str, rule: pl.Expr) -> pa.Check:
        # One verdict for the whole table, so that pandera gathers no failing cells.
        return pa.Check(lambda data: data.lazyframe.select(rule.all()).collect().item(), name=name)

    declared = {
        name: pa.Column(dtype, [check(*each) for each in own.items()], nullable=nullable)
        for name, (dtype, own, nullable) in columns.items()
    }
    checks = [check(*each) for each in rules.items()]
    depth = ValidationDepth.SCHEMA_AND_DATA
    try:
        with config_context(validation_enabled=True, validation_depth=depth):
            pa.DataFrameSchema(declared, checks=checks, strict=True, name="table").validate(table)
    except SchemaError as error:
        # pandera's own text quotes cells, and its exception carries the table: keep only names.
        return f"{error.schema.name} fails {getattr(error.check, 'name', error.check)}"
    return None


def validate_records(
    table: pl.DataFrame, content: dict[str, ColumnSchema], has_units: bool
) -> None:
    """Refuse a table that has other `content` than this, or that no reader could have made."""
    known_split = pl.col("side").is_in(["train", "test", "public"])
    names = {
        "side": ColumnSchema(pl.String, {"known_split": known_split}, nullable=True),
        "unit": ColumnSchema(pl.String, {"named": pl.col("unit") != ""}),
    }
    one_each = {"one_record_per_unit": pl.struct("side", "unit").is_unique()}
    enforce(table, names | content, {} if has_units else one_each)


def label_column(classes: Sequence[str] | None) -> ColumnSchema:
    """An index into the declared classes or, without any, an amount."""
    if not classes:
        return ColumnSchema(pl.Float64, {"finite": pl.col("label").is_finite()})
    return ColumnSchema(pl.Int64, {"declared": pl.col("label").is_between(0, len(classes) - 1)})
