"""Settings of a table: a row of numbers and categories for each record, and a label."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dplib.params.datasets import (
    Choices,
    ClassName,
    Column,
    Columns,
    Encoding,
    RecordDataset,
    RowRules,
)


def _is_a_pair(given: Any) -> Any:
    is_pair = isinstance(given, list | tuple) and len(given) == 2
    if not is_pair or any(isinstance(end, bool) for end in given):
        raise ValueError(
            "should be the least and the greatest value, like [0, 120]: a range is published, so "
            "it is never read from the data"
        )
    return given


def _rises(ends: tuple[float, float]) -> tuple[float, float]:
    if not ends[0] < ends[1]:
        raise ValueError("should give the least value first, and then a greater one")
    return ends


Range = Annotated[tuple[float, float], BeforeValidator(_is_a_pair), AfterValidator(_rises)]
# The order of a model's inputs must survive files that sort their keys.
_ByName = AfterValidator(lambda columns: dict(sorted(columns.items())))


class TableFormat(RowRules):
    """How to read a table. A release carries it, to read new files the same way.

    `numbers` and `categories` are sorted by column name, however they were written.
    """

    numbers: Annotated[dict[ClassName, Range], _ByName] = Field(default_factory=dict)
    categories: Annotated[dict[ClassName, Choices], _ByName] = Field(default_factory=dict)
    label: Column
    classes: Choices | None = None  # a numeric label has its range in `numbers` instead
    unit: Column | None = None
    columns: Columns | None = None  # of a file without a header
    undeclared: Literal["refuse", "missing"] = "refuse"
    empty: Literal["refuse", "skip"] = "refuse"
    decimal: Literal["point", "comma"] | None = None
    quoted: bool | None = None
    encoding: Encoding | None = None

    @property
    def without_label(self) -> Self:
        """The same format, whose `numbers` are only those that a model reads."""
        numbers = {name: ends for name, ends in self.numbers.items() if name != self.label}
        return self.model_copy(update={"numbers": numbers})

    @model_validator(mode="after")
    def _names_each_column_once(self) -> Self:
        if (self.label in self.numbers) == bool(self.classes):
            raise ValueError(
                "either list the label's values in `classes` or, if it is an amount, give its "
                f"range under `numbers`, like `numbers: {{{self.label}: [0, 100]}}`"
            )
        if not (inputs := (*self.without_label.numbers, *self.categories)):
            raise ValueError(
                "name the columns to learn from, like `numbers: {age: [0, 120]}` or "
                "`categories: {tariff: [flat, timed]}`"
            )
        used = [name for name in (*inputs, self.label, self.unit) if name]
        if len(set(used)) < len(used):
            raise ValueError(
                "`numbers`, `categories`, `label` and `unit` should name different columns"
            )
        if self.columns and (absent := [name for name in used if name not in self.columns]):
            raise ValueError(f"`columns` lacks {absent[0]!r}; list all the file's columns in order")
        return self


class TableDataset(RecordDataset, TableFormat):
    """A data set of rows, each with a label to predict."""

    shown_keys = (*RecordDataset.shown_keys, "numbers", "categories")

    kind: Literal["table"]
    row_numbers: Columns | None = None  # which take no part in the split

    def is_as_voted(self, key: str, value: Any, answers: Mapping[str, Any]) -> bool:
        if key not in ("numbers", "categories"):
            return super().is_as_voted(key, value, answers)
        return all(value[name] in (answers.get(f"column {name}") or {}).values() for name in value)

    @property
    def is_split_by_cells(self) -> bool:
        """Categories alone tell few rows apart, so such a row is named by all its cells."""
        return not (self.without_label.numbers or self.unit or self.test_path)

    @property
    def format(self) -> TableFormat:
        return TableFormat(**{key: getattr(self, key) for key in TableFormat.model_fields})


SETTINGS = TableDataset
