"""The keys of a data set of texts."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from dplib.data.table.config import Range
from dplib.params.datasets import (
    Choices,
    ClassName,
    Column,
    Columns,
    Encoding,
    RecordDataset,
    RowRules,
)


class TextFormat(RowRules):
    """How to read files of texts. A release carries it, to read new files the same way."""

    input: Columns
    target: Column | None = None
    label: Column | None = None
    classes: Choices | None = None
    # The range of a numeric label. Neither key is in a dump unless it is set.
    numbers: dict[ClassName, Range] = Field(
        default_factory=dict, exclude_if=lambda given: not given
    )
    decimal: Literal["point", "comma"] | None = Field(
        default=None, exclude_if=lambda mark: not mark
    )
    unit: Column | None = None
    empty: Literal["refuse", "skip"] = "refuse"
    # Whether a record that has only some of its inputs is read. Unless set, no dump has the key.
    partial_inputs: bool = Field(default=False, exclude_if=lambda is_set: not is_set)
    quoted: bool | None = None
    columns: Columns | None = None  # of a file without a header
    encoding: Encoding | None = None

    @model_validator(mode="after")
    def _has_one_task(self) -> Self:
        if (self.target is None) == (self.label is None):
            raise ValueError(
                "give either `target`, the column of the text to write, or `label`, the column "
                "of the class or the amount to predict, and not both"
            )
        if self.label and not (self.classes or self.numbers):
            raise ValueError(
                "`label` needs `classes`, like `classes: [low, high]`, or else a range, like "
                f"`numbers: {{{self.label}: [0, 100]}}`: either is published, so it is never read "
                "from the data"
            )
        if self.numbers and [*self.numbers] != [self.label]:
            raise ValueError(
                "of texts, `numbers` has only the range of the column in `label`; remove the others"
            )
        if self.numbers and self.classes:
            raise ValueError("give the label either `classes` or a range in `numbers`, not both")
        if self.target and self.classes:
            raise ValueError("`classes` goes with `label`, not with `target`; remove it")
        columns = [name for name in (*self.input, self.target, self.label, self.unit) if name]
        if len(set(columns)) < len(columns):
            raise ValueError("`input`, `target`, `label` and `unit` should name different columns")
        if self.columns and (absent := [name for name in columns if name not in self.columns]):
            raise ValueError(f"`columns` lacks {absent[0]!r}; list all the file's columns in order")
        return self


class TextDataset(RecordDataset, TextFormat):
    """A data set of texts, each with a text to write or a label to predict."""

    shown_keys = (*RecordDataset.shown_keys, "numbers")
    needs_text_extra = True

    kind: Literal["text"]

    def is_as_voted(self, key: str, value: Any, answers: Mapping[str, Any]) -> bool:
        if key != "numbers":
            return super().is_as_voted(key, value, answers)
        return all(value[name] in (answers.get(f"column {name}") or {}).values() for name in value)

    @property
    def format(self) -> TextFormat:
        return TextFormat(**{key: getattr(self, key) for key in TextFormat.model_fields})


SETTINGS = TextDataset
