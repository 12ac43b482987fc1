from datetime import datetime, timedelta

import polars as pl
import pytest

from dplib.data.series.config import SeriesFormat
from dplib.data.series.reader import validate_series
from dplib.errors import InputError

FORMAT = SeriesFormat(unit="id", time="time", values="kwh")
TABLE = pl.DataFrame(
    {
        "unit": ["secret1"] * 3 + ["secret2"] * 2,
        "time": [datetime(2031, 1, 1, hour) for hour in (0, 1, 2, 0, 1)],
        "value_0": [0.7391, None, 0.0, 1.0, 2.0],
    }
)
VALUE = pl.col("value_0")


def test_a_table_with_gaps_passes_with_or_without_groups():
    validate_series(TABLE, FORMAT)
    validate_series(TABLE.with_columns(pl.lit("a").alias("group:area")), FORMAT)
    validate_series(TABLE.with_columns(-VALUE), FORMAT.model_copy(update={"negative": "keep"}))


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (TABLE.clear(), "no rows"),
        (TABLE.with_columns(VALUE + None), "'kwh' has no usable reading"),
        (TABLE.with_columns(VALUE.fill_null(float("inf"))), "value_0 fails finite"),
        (TABLE.with_columns(VALUE.fill_null(float("nan"))), "value_0 fails finite"),
        (TABLE.with_columns(-VALUE), "value_0 fails not_negative"),
        (TABLE.with_columns(VALUE.cast(pl.String)), "value_0 fails dtype"),
        (TABLE.with_columns(pl.col("time") + timedelta(minutes=1)), "time fails on_the_grid"),
        (TABLE.with_columns(pl.col("time").shift()), "time fails not_nullable"),
        (TABLE.with_columns(unit=pl.lit("")), "unit fails named"),
        (TABLE[[0, 2]], "time fails one_row_per_step"),
        (TABLE[[0, 0, 1]], "time fails one_row_per_step"),
        (TABLE[[0, 3, 1]], "unit fails sorted"),
        (TABLE.drop("value_0"), "column_in_dataframe"),
    ],
)
def test_a_broken_table_is_refused_without_quoting_it(table, cause):
    with pytest.raises(InputError, match=cause) as caught:
        validate_series(table, FORMAT)
    assert not any(private in str(caught.value) for private in ("secret", "2031", "7391"))
    assert caught.value.__context__ is None
