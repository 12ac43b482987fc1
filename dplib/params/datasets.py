"""The `datasets` block of params.yaml: where the data is, how to read it, whom to protect."""

from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NaiveDatetime, field_validator, model_validator

from dplib.params.fields import Count, Duration, Positive, Probability, Seed, Settings

# An empty name would silently stand for no column, and so for no unit.
Column = Annotated[str, Field(pattern=r"\S")]


def _listed(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


class Budget(Settings):
    """What all runs on a data set may spend together."""

    epsilon: Positive
    delta: Probability
    renyi_order: Annotated[Positive, Field(gt=1, le=1024)] | None = None


class SeriesFormat(Settings):
    """How to read files of readings. A release carries it, to read new files the same way."""

    unit: Column | None = None
    time: Column | tuple[Column, Column]  # one column, or a date's and a clock's
    values: Annotated[tuple[Column, ...], Field(min_length=1), BeforeValidator(_listed)]
    frequency: Duration = timedelta(hours=1)
    aggregate: Literal["sum", "mean"] = "sum"
    interval: Duration | None = None
    negative: Literal["keep", "mask"] | None = None
    date_order: Literal["day-first", "month-first"] | None = None
    decimal: Literal["point", "comma"] | None = None

    @field_validator("frequency")
    @classmethod
    def _divides_a_day(cls, frequency: timedelta) -> timedelta:
        if timedelta(days=1) % frequency:
            raise ValueError("should divide a day evenly, like 15min, 1h or 1d")
        return frequency

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.interval and self.interval > self.frequency:
            raise ValueError("`interval` is longer than `frequency`; raise `frequency` to match")
        if self.interval and self.aggregate == "sum" and self.frequency % self.interval:
            raise ValueError("to sum readings, `frequency` should be a multiple of `interval`")
        columns = [name for name in (self.unit, *self.time_columns, *self.values) if name]
        if len(set(columns)) < len(columns):
            raise ValueError("`unit`, `time` and `values` should each name different columns")
        return self

    @property
    def time_columns(self) -> tuple[str, ...]:
        return (self.time,) if isinstance(self.time, str) else self.time

    @property
    def keeps_negatives(self) -> bool:
        """By default a negative amount (a sum) is a fault, and a negative level (a mean) is not."""
        return self.negative == "keep" if self.negative else self.aggregate == "mean"


class Split(Settings):
    """What is held out: a share of the units or, for a single series, the time after a date."""

    test_fraction: Probability = 0.2
    seed: Seed = 0
    train_end: NaiveDatetime | None = None
    test_start: NaiveDatetime | None = None
    test_end: NaiveDatetime | None = None

    @model_validator(mode="after")
    def _dates_in_order(self) -> Self:
        dates = [date for date in (self.train_end, self.test_start, self.test_end) if date]
        if dates and not self.train_end:
            raise ValueError("test_start and test_end need train_end")
        if dates != sorted(dates):
            raise ValueError("train_end, test_start and test_end should be in that order in time")
        return self


class SeriesDataset(SeriesFormat):
    """A data set of readings over time, from many units or from a single source."""

    kind: Literal["series"]
    path: str
    group: Column | None = None
    split: Split = Split()
    population: Count | None = None
    budget: Budget | None = None
    public: bool = False

    @model_validator(mode="after")
    def _declares_what_is_public(self) -> Self:
        if self.public == (self.budget is not None):
            raise ValueError(
                "give either a budget, like `budget: {epsilon: 10, delta: 1.0e-5}`, "
                "or `public: true`, and not both"
            )
        if not self.public and self.population is None:
            raise ValueError(
                "private data needs `population`: a round, public figure for the number of "
                "units, held-out ones included"
            )
        if self.unit and self.split.train_end:
            raise ValueError("data with a `unit` is split by unit; remove the dates from `split`")
        if not self.unit and not self.public and not self.split.train_end:
            raise ValueError(
                "name the column of who is protected in `unit`; or, for a single private series, "
                'say where training ends, like `split: {train_end: "2024-01-01"}`'
            )
        return self

    @property
    def format(self) -> SeriesFormat:
        """The keys that say how to read the files, and nothing else."""
        return SeriesFormat(**{key: getattr(self, key) for key in SeriesFormat.model_fields})
