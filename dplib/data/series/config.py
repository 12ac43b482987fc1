"""The keys of a data set of series."""

import difflib
import re
from datetime import timedelta
from typing import Annotated, Any, Literal, Self, cast
from zoneinfo import available_timezones

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NaiveDatetime,
    field_validator,
    model_validator,
)

from dplib.params.datasets import (
    BaseDataset,
    Chosen,
    ClassName,
    Column,
    Columns,
    Encoding,
    HashSplit,
    Location,
    RowRules,
)
from dplib.params.fields import Duration, OneOrSeveral, Settings, fold, suggest

_DECLARE_PERIOD = (
    "declare the period of training, like "
    '`split: {train_start: "2023-01-01", train_end: "2024-01-01"}`'
)


def _known_zone(name: str) -> str:
    zones = {zone.lower(): zone for zone in available_timezones()}
    if name.lower() not in zones:
        near = difflib.get_close_matches(name.lower(), zones, n=1)
        raise ValueError(f"should name a zone, like {zones[near[0]] if near else 'Europe/London'}")
    return zones[name.lower()]


Zone = Annotated[str, AfterValidator(_known_zone)]
Aggregate = Literal["sum", "mean"]

_FILE_NAME = re.compile(
    r"(?i)\.(csv|tsv|txt|json|jsonl|ndjson|parquet|pq|xlsx?|ods|gz|bz2|xz|zip)$|^(\.?/|data/|~)"
)
_SPELLING = ("path", "time", "date_order", "decimal", "encoding")  # of a side file


class SideFile(Settings):
    """A public table of covariates, which is joined to every unit by time."""

    path: Location | None = Field(default=None, exclude_if=lambda path: path is None)
    time: Column | tuple[Column, Column] | None = None  # by default, the column that holds times
    # Without any, the file lists dates, and its one covariate is 1 on those days.
    columns: Annotated[tuple[Column, ...], OneOrSeveral] = ()
    name: Column = "holiday"  # of that covariate
    where: dict[ClassName, Chosen] = Field(default_factory=dict)
    interval: Duration | None = None
    timezone: Zone | None = None  # by default, that of the readings
    time_marks: Literal["start", "end"] | None = None
    date_order: Literal["day-first", "month-first"] | None = None
    decimal: Literal["point", "comma"] | None = None
    encoding: Encoding | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """Its covariates."""
        return self.columns or (self.name,)

    @property
    def time_columns(self) -> tuple[str, ...]:
        return (self.time,) if isinstance(self.time, str) else self.time or ()


def _as_entries(given: Any) -> Any:
    """Take a name, a file's path, a block of keys, several of those, or blocks under names."""
    if given is None or given == "none":
        return ()
    if isinstance(given, dict) and not given.keys() & {"path", "time", "columns"}:
        blocks = {k: {"path": v} if isinstance(v, str) else v for k, v in given.items()}
        if all(isinstance(each, dict) for each in blocks.values()) and not (
            given.keys() & SideFile.model_fields.keys() or "file" in given
        ):
            return [b if b.get("columns") else {"name": name} | b for name, b in blocks.items()]
    return given if isinstance(given, list | tuple) else [given]


def _as_entry(given: Any) -> Any:
    # Choosing here keeps the errors of the other alternative out of the message.
    if isinstance(given, str) and _FILE_NAME.search(given):
        return SideFile(path=given)
    if isinstance(given, dict):
        return SideFile.model_validate(given)
    if not isinstance(given, SideFile) and not (isinstance(given, str) and given.strip()):
        raise ValueError(
            "should be a column's name, or a file like "
            "{path: data/weather.csv, time: time, columns: [temperature]}"
        )
    return given


def _as_aggregates(given: Any) -> Any:
    words = given if isinstance(given, dict) else {"": given}
    if not all(str(word).lower() in ("sum", "mean") for word in words.values()):
        raise ValueError(
            "should be sum or mean, or one of them for each column, like "
            "{kwh: sum, temperature: mean}"
        )
    return {k: v.lower() for k, v in given.items()} if isinstance(given, dict) else given.lower()


Covariates = Annotated[
    tuple[Annotated[str | SideFile, BeforeValidator(_as_entry)], ...], BeforeValidator(_as_entries)
]


class SeriesFormat(RowRules):
    """How to read files of readings. A release carries it, to read new files the same way."""

    unit: Column | None = None
    # The column that tells apart the series of one unit, which are added up.
    meter: Column | None = Field(default=None, exclude_if=lambda column: column is None)
    time: Column | tuple[Column, Column]  # one column, or a date's and a clock's
    values: Columns
    frequency: Duration = timedelta(hours=1)
    aggregate: Annotated[Aggregate | dict[str, Aggregate], BeforeValidator(_as_aggregates)] = "sum"
    interval: Duration | None = None
    negative: Literal["keep", "mask"] | None = None
    date_order: Literal["day-first", "month-first"] | None = None
    decimal: Literal["point", "comma"] | None = None
    encoding: Encoding | None = None
    # The other layouts show in the header.
    layout: Literal["column-per-unit", "file-per-unit", "folder-per-unit"] | None = None
    other_columns: Annotated[tuple[Column, ...], OneOrSeveral] = ()
    timezone: Zone | None = None
    time_marks: Literal["start", "end"] | None = None
    cumulative: bool = False
    # The longest gap over which a register is interpolated.
    interpolate: Duration | None = Field(default=None, exclude_if=lambda gap: gap is None)
    # Inputs whose future is known: columns of the data, and public files.
    covariates: Covariates = Field(default=(), exclude_if=lambda entries: not entries)

    @field_validator("meter")
    @classmethod
    def _may_be_none(cls, meter: str | None) -> str | None:
        """`--set meter=none` undoes the key of a release, or the guess of `dplib init`."""
        return None if meter == "none" else meter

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
        if self.interval and self.has_sums and self.frequency % self.interval:
            raise ValueError("to sum readings, `frequency` should be a multiple of `interval`")
        columns = [name for name in (self.unit, *self.time_columns, *self.values) if name]
        if len(set(columns)) < len(columns):
            raise ValueError("`unit`, `time` and `values` should each name different columns")
        return self

    @model_validator(mode="after")
    def _describes_one_export(self) -> Self:
        if self.is_wide and not (self.unit and len(self.values) == 1):
            raise ValueError(
                "with a column for each unit, say what a column stands for and what it holds, "
                "like `unit: meter` and `values: [kwh]`"
            )
        if self.is_by_file and not self.unit:
            raise ValueError("with files for each unit, say who is protected, like `unit: home`")
        if self.interpolate and not self.cumulative:
            raise ValueError("`interpolate` goes with `cumulative: true`; remove it")
        if self.other_columns and not self.is_wide:
            raise ValueError("`other_columns` goes with `layout: column-per-unit`; remove it")
        if self.cumulative and ("mean" in self.aggregates or self.time_marks == "end"):
            raise ValueError(
                "a `cumulative` register is read at an instant, and its gains are summed; remove "
                "`aggregate` and `time_marks`"
            )
        return self

    @model_validator(mode="after")
    def _has_meters_within_units(self) -> Self:
        if not self.meter:
            return self
        # In a single series, one day's rows would decide on which other days a meter counts.
        if self.is_wide or not self.unit:
            raise ValueError(
                "`meter` tells apart the rows of one `unit`, so it goes with neither a single "
                "series nor `layout: column-per-unit`; remove it, or name whose the meters are"
            )
        unit = () if self.is_by_file else (self.unit,)
        if fold(self.meter) in map(fold, (*unit, *self.time_columns, *self.values)):
            raise ValueError("`meter` should name another column than `unit`, `time` and `values`")
        if fold(self.meter) in map(fold, self.where):
            raise ValueError("a release shows `where`, so it cannot name the column of `meter`")
        return self

    @model_validator(mode="after")
    def _names_each_covariate_once(self) -> Self:
        names = [*map(fold, self.covariate_names)]
        unit = None if self.is_wide or self.is_by_file else self.unit
        others = filter(None, (unit, self.meter, *self.time_columns, *self.values))
        taken = {*map(fold, others)}
        for name in self.covariate_names:
            if fold(name) in taken:
                raise ValueError(
                    f"{name!r} is in `covariates` and in `values`, `time`, `unit` or `meter`; "
                    "keep it in one of them"
                )
            if names.count(fold(name)) > 1:
                raise ValueError(
                    f"two covariates are called {name!r}; name each column once, and give each "
                    "list of dates its own `name`"
                )
        known = [*self.values, *self.covariate_names]
        for name in self.aggregate if isinstance(self.aggregate, dict) else ():
            if fold(name) not in map(fold, known):
                raise ValueError(
                    f"`aggregate` names {name!r}, which is in neither `values` nor `covariates`; "
                    f"{suggest(name, known)}"
                )
        return self

    @property
    def covariate_names(self) -> tuple[str, ...]:
        """Every covariate, in the order in which a model takes them."""
        names = ((each,) if isinstance(each, str) else each.names for each in self.covariates)
        return tuple(name for each in names for name in each)

    @property
    def own_covariates(self) -> tuple[str, ...]:
        """The covariates that are columns of the data, and so each unit's private data."""
        return tuple(each for each in self.covariates if isinstance(each, str))

    @property
    def side_files(self) -> tuple[SideFile, ...]:
        return tuple(each for each in self.covariates if isinstance(each, SideFile))

    def aggregate_of(self, column: str) -> Aggregate:
        """A single word is for `values`. Unless it is named, a covariate is averaged."""
        is_value = fold(column) in map(fold, self.values)
        if isinstance(self.aggregate, str):
            return self.aggregate if is_value else "mean"
        named = {fold(name): way for name, way in self.aggregate.items()}
        return named.get(fold(column), "sum" if is_value else "mean")

    @property
    def aggregates(self) -> tuple[Aggregate, ...]:
        """How each of `values` is aggregated."""
        if isinstance(self.aggregate, str):
            return (self.aggregate,) * len(self.values)
        return tuple(map(self.aggregate_of, self.values))

    @property
    def has_sums(self) -> bool:
        return "sum" in self.aggregates

    def of_column(self, column: str) -> Self:
        """These keys as they apply to one of `values`, or to a covariate."""
        if column not in self.values:
            keys = {"aggregate": self.aggregate_of(column), "negative": "keep", "cumulative": False}
            return self.model_copy(update=keys)
        if isinstance(self.aggregate, str):
            return self
        return self.model_copy(update={"aggregate": self.aggregate_of(column)})

    @property
    def is_wide(self) -> bool:
        return self.layout == "column-per-unit"

    @property
    def is_by_file(self) -> bool:
        """Whether a unit's id is the name of a file or of a folder."""
        return self.layout in ("file-per-unit", "folder-per-unit")

    @property
    def time_columns(self) -> tuple[str, ...]:
        return (self.time,) if isinstance(self.time, str) else self.time

    @property
    def keeps_negatives(self) -> bool:
        """By default a negative amount (a sum) is a fault, and a negative level (a mean) is not.

        Where the columns differ, this says whether any keeps them. `of_column` tells them apart.
        """
        return self.negative == "keep" if self.negative else "mean" in self.aggregates


class Split(HashSplit):
    """What is held out: a share of the units, the time after a date, or both."""

    train_start: NaiveDatetime | None = None
    train_end: NaiveDatetime | None = None
    test_start: NaiveDatetime | None = None
    test_end: NaiveDatetime | None = None

    @model_validator(mode="after")
    def _dates_in_order(self) -> Self:
        dates = [*filter(None, (self.train_start, self.train_end, self.test_start, self.test_end))]
        if dates and not self.train_end:
            raise ValueError("train_start, test_start and test_end need train_end")
        if dates != sorted(dates):
            raise ValueError(
                "train_start, train_end, test_start and test_end should be in that order in time"
            )
        return self


class SeriesDataset(BaseDataset, SeriesFormat):
    """A data set of readings over time, from many units or from a single source."""

    shown_keys = ("population", "frequency")

    kind: Literal["series"]
    split: Split = Split()
    span: Duration = timedelta(days=1)

    @model_validator(mode="after")
    def _can_be_split(self) -> Self:
        if self.is_wide and self.inline_groups:
            raise ValueError("with a column for each unit, give the groups in `group_path`")
        if self.meter and fold(self.meter) in map(fold, self.groups):
            raise ValueError("a report shows each `group`, so it cannot be the column of `meter`")
        # Settings without a start still open the models that were paid for with a window as unit.
        has_period = self.split.train_start or (self.split.train_end and self.population)
        if not (self.unit or self.public or has_period):
            raise ValueError(
                "name the column of who is protected in `unit`; or, for a single private series, "
                f"{_DECLARE_PERIOD}"
            )
        return self

    @model_validator(mode="after")
    def _keeps_a_span_to_itself(self) -> Self:
        if self.unit or not self.split.train_start:
            if "span" in self.model_fields_set:
                raise ValueError(f"`span` is for a single series; remove it, or {_DECLARE_PERIOD}")
            return self
        if self.span < timedelta(days=1) or self.span % timedelta(hours=1):
            raise ValueError("`span` should be whole hours and at least a day, like 1d, 36h or 1w")
        if not self.interval:
            raise ValueError(
                "a single series needs `interval`, the time between its readings: if that were "
                "inferred, one day's rows could change how every other day is read"
            )
        if self.cumulative and not self.keeps_negatives:
            raise ValueError(
                "a single register needs `negative: keep`: if its falls were masked, one day's "
                "readings could decide which steps are masked months later"
            )
        return self

    @model_validator(mode="after")
    def _can_find_its_covariates(self) -> Self:
        if not all(each.path for each in self.side_files):
            raise ValueError(
                "a file of `covariates` needs its `path`; for columns of the data itself, write "
                "`covariates: [temperature]`"
            )
        return self

    def meaning(self, *, as_given: bool = False) -> dict[str, Any]:
        keys = super().meaning(as_given=as_given)
        for entry in keys.get("covariates", ()):
            for key in _SPELLING if isinstance(entry, dict) else ():
                entry.pop(key, None)
        return keys

    def without_covariates(self) -> Self:
        if not self.covariates:
            return self
        keys = {key: getattr(self, key) for key in self.model_fields_set - {"covariates"}}
        if isinstance(self.aggregate, dict):
            ways = dict(zip(self.values, self.aggregates, strict=True))
            keys["aggregate"] = ways if len({*self.aggregates}) > 1 else self.aggregates[0]
        if self.is_wide and self.own_covariates:  # whose columns are still no unit's
            keys["other_columns"] = (*self.other_columns, *self.own_covariates)
        return cast(Self, self.model_construct(**keys))

    @property
    def side_paths(self) -> tuple[str, ...]:
        return tuple(str(each.path) for each in self.side_files)

    @property
    def charged_unit(self) -> str | None:
        if self.is_by_file:  # `unit` is then only a word, and a folder holds several files
            return f"{self.unit}'s {str(self.layout).partition('-')[0]}"
        return self.unit

    @property
    def held_out_units(self) -> float:
        return super().held_out_units if self.unit else 0

    @property
    def is_one_series(self) -> bool:
        return not self.unit

    @property
    def has_fixed_dates(self) -> bool:
        return self.is_one_series or bool(self.split.train_end)

    @property
    def unit_problem(self) -> str | None:
        if self.unit or self.public or self.span_hours:
            return None
        return (
            "would protect a window, which protects no reading. To protect each day, "
            f"{_DECLARE_PERIOD}, give the data set its `interval`, and remove `population`."
        )

    @property
    def span_hours(self) -> int | None:
        """A single series protects a span of time once its training period is declared."""
        is_declared = self.split.train_start and not self.unit
        return self.span // timedelta(hours=1) if is_declared else None

    @property
    def protected_units(self) -> int | None:
        start, end = self.split.train_start, self.split.train_end
        if self.unit or not (start and end):
            return self.population
        return max((end - start) // self.span, 1)

    @property
    def format(self) -> SeriesFormat:
        keys = {key: getattr(self, key) for key in SeriesFormat.model_fields}
        keys["covariates"] = [  # a release must not show where the holder keeps its files
            each if isinstance(each, str) else each.model_copy(update={"path": None})
            for each in self.covariates
        ]
        return SeriesFormat(**keys)

    @property
    def training_share(self) -> float:
        return 1 - self.split.test_fraction


SETTINGS = SeriesDataset


def steps_per_period(frequency: timedelta) -> int:
    """The steps after which a series tends to repeat: a day's, or a week's for daily data."""
    steps_per_day = timedelta(days=1) // frequency
    return steps_per_day if steps_per_day > 1 else 7
