"""The `datasets` block of params.yaml: where the data is, how to read it, whom to protect."""

import codecs
import difflib
import re
import unicodedata
from datetime import timedelta
from typing import Annotated, Any, Literal, Self
from zoneinfo import available_timezones

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NaiveDatetime,
    field_validator,
    model_validator,
)

from dplib.params.fields import (
    Count,
    Duration,
    Name,
    OneOrSeveral,
    Positive,
    Probability,
    Seed,
    Settings,
    suggest,
)
from dplib.params.ids import IdRules, Similar, Treatment

# It begins a caveat of some statements of format 1.
UNCONFIRMED = "Settings that were read from the data without noise"
DECLARE_PERIOD = (
    "declare the period of training, like "
    '`split: {train_start: "2023-01-01", train_end: "2024-01-01"}`'
)

# An empty name would silently stand for no column, and so for no unit.
Column = Annotated[str, Field(pattern=r"\S")]


def _spelt_out(given: Any) -> Any:
    # YAML reads a bare 0 or true as a number or a truth value.
    return str(given).lower() if isinstance(given, int | float) else given


Columns = Annotated[tuple[Column, ...], Field(min_length=1), OneOrSeveral]
ClassName = Annotated[str, Field(pattern=r"\S"), BeforeValidator(_spelt_out)]
Location = Annotated[str, Field(pattern=r"\S")]  # an empty path would be the whole workspace


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)  # which also refuses codecs that are not for text
    except (LookupError, ValueError):
        raise ValueError("should name an encoding, like utf-8, cp1252 or shift_jis") from None
    return codecs.lookup(name).name


def _known_zone(name: str) -> str:
    zones = {zone.lower(): zone for zone in available_timezones()}
    if name.lower() not in zones:
        near = difflib.get_close_matches(name.lower(), zones, n=1)
        raise ValueError(f"should name a zone, like {zones[near[0]] if near else 'Europe/London'}")
    return zones[name.lower()]


Encoding = Annotated[str, AfterValidator(_known_encoding)]
Zone = Annotated[str, AfterValidator(_known_zone)]


class Budget(Settings):
    """What all runs on a data set may spend together."""

    epsilon: Positive
    delta: Probability
    renyi_order: Annotated[Positive, Field(gt=1, le=1024)] | None = None


class SeriesFormat(IdRules):
    """How to read files of readings. A release carries it, to read new files the same way."""

    unit: Column | None = None
    time: Column | tuple[Column, Column]  # one column, or a date's and a clock's
    values: Columns
    frequency: Duration = timedelta(hours=1)
    aggregate: Literal["sum", "mean"] = "sum"
    interval: Duration | None = None
    negative: Literal["keep", "mask"] | None = None
    date_order: Literal["day-first", "month-first"] | None = None
    decimal: Literal["point", "comma"] | None = None
    encoding: Encoding | None = None
    layout: Literal["column-per-unit"] | None = None  # the others show in the header
    other_columns: Annotated[tuple[Column, ...], OneOrSeveral] = ()
    timezone: Zone | None = None
    time_marks: Literal["start", "end"] | None = None
    cumulative: bool = False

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

    @model_validator(mode="after")
    def _describes_one_export(self) -> Self:
        if self.layout and not (self.unit and len(self.values) == 1):
            raise ValueError(
                "with a column for each unit, say what a column stands for and what it holds, "
                "like `unit: meter` and `values: [kwh]`"
            )
        if self.other_columns and not self.layout:
            raise ValueError("`other_columns` goes with `layout: column-per-unit`; remove it")
        if self.cumulative and (self.aggregate == "mean" or self.time_marks == "end"):
            raise ValueError(
                "a `cumulative` register is read at an instant, and its gains are summed; remove "
                "`aggregate` and `time_marks`"
            )
        return self

    @property
    def time_columns(self) -> tuple[str, ...]:
        return (self.time,) if isinstance(self.time, str) else self.time

    @property
    def keeps_negatives(self) -> bool:
        """By default a negative amount (a sum) is a fault, and a negative level (a mean) is not."""
        return self.negative == "keep" if self.negative else self.aggregate == "mean"


class TextFormat(IdRules):
    """How to read files of texts. A release carries it, to read new files the same way."""

    input: Columns
    target: Column | None = None
    label: Column | None = None
    classes: tuple[ClassName, ...] | None = None
    unit: Column | None = None
    empty: Literal["refuse", "skip"] = "refuse"
    quoted: bool | None = None
    columns: Columns | None = None  # of a file without a header
    encoding: Encoding | None = None

    @field_validator("classes")
    @classmethod
    def _can_be_told_apart(cls, classes: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if classes is None:
            return None
        if len({fold_label(name) for name in classes}) < max(len(classes), 2):
            raise ValueError("should list two or more labels, each once, whatever its letter case")
        return classes

    @model_validator(mode="after")
    def _has_one_task(self) -> Self:
        if (self.target is None) == (self.label is None):
            raise ValueError(
                "give either `target`, the column of the text to write, or `label`, the column "
                "of the class to predict, and not both"
            )
        if self.label and not self.classes:
            raise ValueError(
                "`label` needs `classes`, like `classes: [low, high]`: the set of labels is "
                "published, so it is never read from the data"
            )
        if self.target and self.classes:
            raise ValueError("`classes` goes with `label`, not with `target`; remove it")
        columns = [name for name in (*self.input, self.target, self.label, self.unit) if name]
        if len(set(columns)) < len(columns):
            raise ValueError("`input`, `target`, `label` and `unit` should name different columns")
        if self.columns and (absent := [name for name in columns if name not in self.columns]):
            raise ValueError(f"`columns` lacks {absent[0]!r}; list all the file's columns in order")
        return self


def fold_label(label: str) -> str:
    """Reduce a label to what matters: not its case, nor a whole number's `.0` or `e+00`."""
    folded = unicodedata.normalize("NFKC", label.strip()).casefold()
    return re.sub(r"^(-?\d+)([.,]0+)?(e[+-]?0+)?$", r"\1", folded)


def label_index(names: tuple[str, ...]) -> dict[str, int]:
    """The position of each folded label. UCI's files, and people, may end one with a full stop."""
    index = {fold_label(name): position for position, name in enumerate(names)}
    return {f"{name}.": position for name, position in index.items()} | index


class HashSplit(Settings):
    """What is held out: a share, picked by a seeded hash."""

    test_fraction: Probability = 0.2
    seed: Seed = 0


class Split(HashSplit):
    """What is held out: a share of the units or, for a single series, the time after a date."""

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


class BaseDataset(IdRules):
    """What every kind of data set declares: where it is, how large, and how private."""

    kind: str
    extends: Name | None = None
    path: str
    unit: Column | None = None
    # Declared again, since the stages' settings must have them.
    similar_ids: Similar = None
    total_ids: Treatment = None
    missing_ids: Treatment = None
    public_path: Location | None = None
    group: Columns | None = None
    group_path: Location | None = None
    population: Count | None = None
    budget: Budget | None = None
    public: bool = False
    paid_schema: Annotated[str, Field(pattern="^[0-9a-f]{32}$")] | None = None  # a charge's id
    unconfirmed: Annotated[tuple[Name, ...], OneOrSeveral] = ()  # keys that were read from the data

    @field_validator("unconfirmed", mode="before")
    @classmethod
    def _names_keys(cls, keys: Any) -> Any:
        known = [*cls.model_fields, "windows", "training"]  # those two are an experiment's
        for key in keys if isinstance(keys, list) else [keys] if isinstance(keys, str) else ():
            if str(key) not in known:
                raise ValueError(f"there is no key {key!r}; {suggest(str(key), known)}")
        return keys or ()

    @model_validator(mode="after")
    def _declares_what_is_public(self) -> Self:
        if self.public == (self.budget is not None):
            raise ValueError(
                "give either a budget, like `budget: {epsilon: 10, delta: 1.0e-5}`, "
                "or `public: true`, and not both"
            )
        if not self.public and self.population is None and not self.is_one_series:
            raise ValueError(
                "private data needs `population`: a round, public figure for the number of "
                "units, held-out ones included"
            )
        return self

    @model_validator(mode="after")
    def _can_find_its_groups(self) -> Self:
        if len(set(self.groups)) < len(self.groups) or self.unit in self.groups:
            raise ValueError("`group` should name each column once, and not that of `unit`")
        if self.group_path and not (self.unit and self.groups):
            raise ValueError(
                "`group_path` gives each unit its groups; name its columns in `unit` and `group`, "
                "or remove it"
            )
        return self

    @property
    def is_one_series(self) -> bool:
        """Whether these are the readings of a single source, which has no units to count."""
        return self.kind == "series" and not self.unit

    @property
    def span_hours(self) -> int | None:
        """The length of time whose readings are protected, where that is the unit."""
        return None

    @property
    def protected_units(self) -> int | None:
        """A public figure for how many there are."""
        return self.population

    @property
    def to_confirm(self) -> tuple[str, ...]:
        """The keys that keep a release from being shared. Public data has none."""
        return () if self.public else self.unconfirmed

    @property
    def groups(self) -> tuple[str, ...]:
        """The columns by which results are broken down."""
        return self.group or ()

    @property
    def inline_groups(self) -> tuple[str, ...]:
        """The groups that are columns of the data's own files."""
        return () if self.group_path else self.groups

    @property
    def has_public(self) -> bool:
        """Whether there are records, beside those trained and tested on, that anyone may see."""
        return bool(self.public_path)

    @property
    def paths(self) -> tuple[str, ...]:
        """Every place that is read."""
        return tuple(path for path in (self.path, self.public_path, self.group_path) if path)


class SeriesDataset(BaseDataset, SeriesFormat):
    """A data set of readings over time, from many units or from a single source."""

    kind: Literal["series"]
    split: Split = Split()
    span: Duration = timedelta(days=1)

    @model_validator(mode="after")
    def _can_be_split(self) -> Self:
        if self.layout and self.inline_groups:
            raise ValueError("with a column for each unit, give the groups in `group_path`")
        if self.unit and self.split.train_end:
            raise ValueError("data with a `unit` is split by unit; remove the dates from `split`")
        # Settings without a start still open the models that were paid for with a window as unit.
        has_period = self.split.train_start or (self.split.train_end and self.population)
        if not (self.unit or self.public or has_period):
            raise ValueError(
                "name the column of who is protected in `unit`; or, for a single private series, "
                f"{DECLARE_PERIOD}"
            )
        return self

    @model_validator(mode="after")
    def _keeps_a_span_to_itself(self) -> Self:
        if not self.split.train_start:
            if "span" in self.model_fields_set:
                raise ValueError(f"`span` is for a single series; remove it, or {DECLARE_PERIOD}")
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

    @property
    def span_hours(self) -> int | None:
        """A single series protects a span of time once its training period is declared."""
        return self.span // timedelta(hours=1) if self.split.train_start else None

    @property
    def protected_units(self) -> int | None:
        start, end = self.split.train_start, self.split.train_end
        return max((end - start) // self.span, 1) if start and end else self.population

    @property
    def format(self) -> SeriesFormat:
        """The keys that say how to read the files, and nothing else."""
        return SeriesFormat(**{key: getattr(self, key) for key in SeriesFormat.model_fields})

    @property
    def training_share(self) -> float:
        """The expected share of `population` that is trained on."""
        return 1 - self.split.test_fraction


class RecordDataset(BaseDataset):
    """A data set of separate records, whose test set is given or is split off by a hash."""

    test_path: Location | None = None
    public_records: Count | None = None
    other_classes: Literal["refuse", "skip"] = "refuse"  # records whose label `classes` lacks
    split: HashSplit = HashSplit()

    @model_validator(mode="after")
    def _has_one_test_set(self) -> Self:
        if self.test_path and self.split != HashSplit():
            raise ValueError("with `test_path`, all of `path` is trained on; remove `split`")
        return self

    @model_validator(mode="after")
    def _cuts_public_records_from_public_data(self) -> Self:
        if self.public_records and not self.public:
            raise ValueError(
                "records cut from private data are not public; remove `public_records`, and name "
                "records that anyone may see in `public_path`, or use the rule dp_clac, which "
                "needs none"
            )
        if self.public_records and self.public_path:
            raise ValueError("give either `public_records` or `public_path`, and not both")
        return self

    @property
    def has_public(self) -> bool:
        """Whether public records are given, or are to be cut from the training records."""
        return bool(self.public_path or self.public_records)

    @property
    def training_share(self) -> float:
        """The expected share of `population` that is trained on."""
        return 1.0 if self.test_path else 1 - self.split.test_fraction

    @property
    def paths(self) -> tuple[str, ...]:
        """Every place that is read."""
        paths = (self.path, self.test_path, self.public_path, self.group_path)
        return tuple(path for path in paths if path)


class TextDataset(RecordDataset, TextFormat):
    """A data set of texts, each with a text to write or a label to predict."""

    kind: Literal["text"]

    @property
    def format(self) -> TextFormat:
        """The keys that say how to read the files, and nothing else."""
        return TextFormat(**{key: getattr(self, key) for key in TextFormat.model_fields})
