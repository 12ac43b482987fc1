"""The `datasets` block of params.yaml: where the data is, how to read it, whom to protect."""

import codecs
import re
import unicodedata
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from dplib.params.fields import (
    Count,
    Name,
    OneOrSeveral,
    Positive,
    Probability,
    Seed,
    Settings,
    fold,
    suggest,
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


Encoding = Annotated[str, AfterValidator(_known_encoding)]


class Budget(Settings):
    """What all runs on a data set may spend together."""

    epsilon: Positive
    delta: Probability
    renyi_order: Annotated[Positive, Field(gt=1, le=1024)] | None = None


def fold_label(label: str) -> str:
    """Reduce a label to what matters: not its case, nor a whole number's `.0` or `e+00`."""
    folded = unicodedata.normalize("NFKC", label.strip()).casefold()
    return re.sub(r"^(-?\d+)([.,]0+)?(e[+-]?0+)?$", r"\1", folded)


def label_index(names: tuple[str, ...]) -> dict[str, int]:
    """The position of each folded label. UCI's files, and people, may end one with a full stop."""
    index = {fold_label(name): position for position, name in enumerate(names)}
    return {f"{name}.": position for name, position in index.items()} | index


Similar = Literal["same", "different"] | None
Treatment = Literal["skip", "keep"] | None


class IdRules(Settings):
    """What to do with ids that may not be one person's only id. By default they are refused.

    A key that is set shows that some private row needed it, so a release leaves these keys out.
    """

    similar_ids: Similar = Field(default=None, exclude=True)
    total_ids: Treatment = Field(default=None, exclude=True)
    missing_ids: Treatment = Field(default=None, exclude=True)


def _listed(given: Any) -> Any:
    return [*map(_spelt_out, given if isinstance(given, list | tuple) else [given])]


Chosen = Annotated[tuple[str, ...], Field(min_length=1), BeforeValidator(_listed)]


class RowRules(IdRules):
    """Which rows of a table are read: those that have a listed value in each column of `where`."""

    where: dict[ClassName, Chosen] = Field(default_factory=dict, exclude_if=lambda x: not x)

    @model_validator(mode="after")
    def _lists_no_ids(self) -> Self:
        if fold(getattr(self, "unit", None) or "") in map(fold, self.where):
            raise ValueError("a release shows `where`, so it cannot name the column of `unit`")
        return self


class HashSplit(Settings):
    """What is held out: a share, picked by a seeded hash."""

    test_fraction: Probability = 0.2
    seed: Seed = 0


# A new export may need these changed, and is still the same data.
CIRCUMSTANCES = {
    *("path", "test_path", "public_path", "labels", "group", "group_path"),
    *("encoding", "decimal", "quoted", "date_order", "empty", "undeclared", "other_classes"),
    *IdRules.model_fields,
    *("extends", "population", "budget", "public", "paid_schema", "unconfirmed"),
}


class BaseDataset(IdRules):
    """What every kind of data set declares: where it is, how large, and how private."""

    # The keys that describe the people in the data, and that a release shows.
    shown_keys: ClassVar[tuple[str, ...]] = ("population",)
    sibling_files: ClassVar[str | None] = None  # a pattern for files read beside one that is named
    needs_text_extra: ClassVar[bool] = False

    kind: str
    extends: Name | None = None
    path: str
    unit: Column | None = None
    # Declared again without `exclude`, since the stages' plan files must have them.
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

    def is_as_voted(self, key: str, value: Any, answers: Mapping[str, Any]) -> bool:
        """Whether one of `shown_keys` has the value that the votes of `dplib init` found."""
        return bool(value == answers.get(key))

    @property
    def is_one_series(self) -> bool:
        """Whether these are the readings of a single source, which has no units to count."""
        return False

    @property
    def has_fixed_dates(self) -> bool:
        """Whether training ends at a declared date, so that later readings add nothing to it."""
        return False

    @property
    def unit_problem(self) -> str | None:
        """Why a new training would protect too little of this data, and the remedy."""
        return None

    @property
    @abstractmethod
    def format(self) -> Settings:
        """The keys that say how to read the files. A release carries them."""

    @property
    @abstractmethod
    def training_share(self) -> float:
        """The expected share of `population` that is trained on."""

    @property
    def span_hours(self) -> int | None:
        """The length of time whose readings are protected, where that is the unit."""
        return None

    @property
    def charged_unit(self) -> str | None:
        """The unit as the ledger knows it. Epsilons add up only under one such name."""
        return self.unit

    @property
    def held_out_units(self) -> float:
        """A public figure for how many units a hash holds out. It is 0 where none does."""
        return (self.population or 0) * (1 - self.training_share)

    def meaning(self, *, as_given: bool = False) -> dict[str, Any]:
        """The keys that say what is read from the files, and not merely where or how strictly."""
        keys = self.model_dump(mode="json", exclude=CIRCUMSTANCES, exclude_unset=as_given)
        # The other values of these rules only let through a file that was refused.
        rules = {k: v for k in IdRules.model_fields if (v := getattr(self, k)) in ("same", "keep")}
        return keys | rules | ({"test_path": True} if getattr(self, "test_path", None) else {})

    @property
    def protected_units(self) -> int | None:
        """A public figure for the number of protected units."""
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

    def without_covariates(self) -> Self:
        """The data set as a model sees it that takes no covariates."""
        return self

    @property
    def side_paths(self) -> tuple[str, ...]:
        """The public files that hold no unit's records, such as the weather."""
        return ()

    @property
    def paths(self) -> tuple[str, ...]:
        """Every place that is read."""
        paths = (self.path, self.public_path, self.group_path, *self.side_paths)
        return tuple(path for path in paths if path)


class RecordDataset(BaseDataset):
    """A data set of separate records, whose test set is given or is split off by a hash."""

    shown_keys: ClassVar[tuple[str, ...]] = ("population", "classes")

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

    def is_as_voted(self, key: str, value: Any, answers: Mapping[str, Any]) -> bool:
        question = f"classes of {getattr(self, 'label', 'label')}" if key == "classes" else key
        return bool(value == answers.get(question))

    @property
    def has_public(self) -> bool:
        """Whether public records are given, or are to be cut from the training records."""
        return bool(self.public_path or self.public_records)

    @property
    def is_split_by_cells(self) -> bool:
        """Whether a record's split follows from all its cells, and not from its unit or inputs."""
        return False

    @property
    def training_share(self) -> float:
        return 1.0 if self.test_path else 1 - self.split.test_fraction

    @property
    def paths(self) -> tuple[str, ...]:
        paths = (self.path, self.test_path, self.public_path, self.group_path)
        return tuple(path for path in paths if path)


def _can_be_told_apart(names: tuple[str, ...]) -> tuple[str, ...]:
    if len({fold_label(name) for name in names}) < max(len(names), 2):
        raise ValueError("should list two or more values, each once, whatever its letter case")
    return names


Choices = Annotated[tuple[ClassName, ...], AfterValidator(_can_be_told_apart)]
