"""The keys of a data set of texts."""

from typing import Literal, Self

from pydantic import Field, model_validator

from dplib.params.datasets import Choices, Column, Columns, Encoding, RecordDataset, RowRules


class TextFormat(RowRules):
    """How to read files of texts. A release carries it, to read new files the same way."""

    input: Columns
    target: Column | None = None
    label: Column | None = None
    classes: Choices | None = None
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


class TextDataset(RecordDataset, TextFormat):
    """A data set of texts, each with a text to write or a label to predict."""

    needs_text_extra = True

    kind: Literal["text"]

    @property
    def format(self) -> TextFormat:
        return TextFormat(**{key: getattr(self, key) for key in TextFormat.model_fields})


SETTINGS = TextDataset
