"""The time from which to forecast, as a user types it, on the clock of the file."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self
from zoneinfo import ZoneInfo

import polars as pl

from dplib.data.groups import group_columns
from dplib.data.io.times import Calendar
from dplib.data.series.config import SeriesFormat
from dplib.data.series.covariates import COVARIATE_COLUMNS
from dplib.errors import InputError

_EPOCH = datetime(1970, 1, 1)


@dataclass(frozen=True)
class Origin:
    """A time at and after which no reading is used."""

    time: datetime  # in UTC if it `has_offset`, and otherwise as each row's own clock shows it
    has_offset: bool
    format: SeriesFormat
    option: str  # as the caller spells it, for an error

    @classmethod
    def parse(cls, text: str, format: SeriesFormat, option: str) -> Self:
        """Read a date, or a date and a time, in any way that a file may write it."""
        calendar = Calendar(format.date_order)
        for written in (text, f"{text}:00"):  # the second for a bare hour, as in 2024-03-09T06
            row = calendar.rows_of(pl.Series([written]))[0]
            time, zone, order = calendar.parsed["time", "zone", "order"].row(row)
            if order == "either order" and not format.date_order:
                raise InputError(
                    f"{option} {text!r} may begin with the day or with the month; write it as "
                    "YYYY-MM-DD or YYYY-MM-DD HH:MM"
                )
            if time:
                return cls(time, bool(zone), format, option)
        raise InputError(
            f"{option} {text!r} is not a date and time; write it like 2024-03-09 or "
            "'2024-03-09 06:00'"
        )

    def instant(self, zone: str | None) -> datetime:
        """The time as it is stored for readings in a zone such as Europe/Berlin or +01:00."""
        zone = self.format.timezone or zone
        if self.has_offset and not zone:
            raise InputError(
                f"{self.option} has a time zone, but the readings' times have none; leave it out, "
                "or give the readings' zone in `timezone`",
            )
        if self.has_offset or not zone:
            return self.time
        if zone[0] in "+-":
            return self.time - (datetime.strptime(zone, "%z").utcoffset() or timedelta())
        return self.time - (self.time.replace(tzinfo=ZoneInfo(zone)).utcoffset() or timedelta())

    def step(self, zone: str | None) -> int:
        """The first step whose time, as the file would write it, is not before the origin."""
        step = -((_EPOCH - self.instant(zone)) // self.format.frequency)
        return step - (self.format.time_marks == "end")

    def cut(self, readings: pl.DataFrame) -> pl.DataFrame:
        """The rows before the origin and, of the later ones, nothing but their covariates."""
        zones = readings["zone"].unique() if "zone" in readings else [None]
        zone = pl.col("zone") if "zone" in readings else pl.lit(None, pl.String)
        is_before = pl.any_horizontal(
            zone.eq_missing(each) & (pl.col("time") < self.instant(each)) for each in zones
        )
        readings = readings.with_columns(is_before=is_before)
        later = [pl.col(r"^value_\d+$"), pl.col("^zone$"), *map(pl.col, group_columns(readings))]
        has_covariates = pl.any_horizontal(pl.lit(False), pl.col(COVARIATE_COLUMNS).is_not_null())
        kept = readings.filter(pl.col("is_before") | has_covariates)
        return kept.with_columns(pl.when("is_before").then(each) for each in later).drop(
            "is_before"
        )

    def nothing_before(self) -> InputError:
        """The error for a file that begins at the origin or later."""
        return InputError(f"no reading lies before {self.option}; give a later time")
