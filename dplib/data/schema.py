"""Check a table against a pandera schema without quoting a cell. pandera is slow to import."""

from collections.abc import Sequence

import pandera.polars as pa
import polars as pl
from pandera.config import ValidationDepth, config_context
from pandera.errors import SchemaError

from dplib.data.groups import group_columns
from dplib.errors import InputError

NO_ROWS = "The data has no rows. Check `path`."


def enforce(schema: pa.DataFrameSchema, table: pl.DataFrame) -> None:
    """Refuse a table that is empty or breaks a rule, without quoting a cell."""
    if table.is_empty():
        raise InputError(NO_ROWS)
    if broken := _broken_rule(schema, table):
        raise InputError(f"The data breaks its schema: {broken}. Ingest it again.")


def _broken_rule(schema: pa.DataFrameSchema, table: pl.DataFrame) -> str | None:
    # pandera's own text quotes cells, and its exception carries the table: keep only names.
    try:
        with config_context(
            validation_enabled=True, validation_depth=ValidationDepth.SCHEMA_AND_DATA
        ):
            schema.validate(table)
    except SchemaError as error:
        return f"{error.schema.name} fails {getattr(error.check, 'name', error.check)}"
    return None


def holds(name: str, rule: pl.Expr) -> pa.Check:
    # One verdict for the whole table, so that pandera gathers no failing cells.
    return pa.Check(lambda data: data.lazyframe.select(rule.all()).collect().item(), name=name)


def validate_records(table: pl.DataFrame, content: dict[str, pa.Column], has_units: bool) -> None:
    """Refuse a table that has other `content` than this, or that no reader could have made."""
    known_split = pl.col("side").is_in(["train", "test", "public"])
    columns = {
        "side": pa.Column(pl.String, holds("known_side", known_split), nullable=True),
        "unit": pa.Column(pl.String, holds("named", pl.col("unit") != "")),
        **content,
        **{name: pa.Column(pl.String) for name in group_columns(table)},
    }
    one_each = holds("one_record_per_unit", pl.struct("side", "unit").is_unique())
    checks = [] if has_units else [one_each]
    enforce(pa.DataFrameSchema(columns, checks=checks, strict=True, name="table"), table)


def label_column(classes: Sequence[str]) -> pa.Column:
    """An index into the declared classes."""
    return pa.Column(pl.Int64, holds("declared", pl.col("label").is_between(0, len(classes) - 1)))
