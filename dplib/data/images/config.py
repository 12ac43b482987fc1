"""The keys of a data set of labelled images."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from dplib.params.datasets import (
    Choices,
    ClassName,
    Column,
    Encoding,
    Location,
    RecordDataset,
    fold_label,
)
from dplib.params.fields import Count, Decay, Number, Settings

MAX_SIDE = 1024
OTHERS = "others"

Share = Annotated[Number, Field(ge=0, le=1)]
Degrees = Annotated[Number, Field(ge=-360, le=360)]
_ForAllClasses = BeforeValidator(
    lambda given: given if isinstance(given, dict) else {OTHERS: given}
)


class ImageFormat(Settings):
    """How to read files of images. A release carries it, to read new files the same way."""

    shape: tuple[Count, ...]  # height, width and, for colour, 3
    classes: Choices
    unit: Column | None = None

    @field_validator("shape", mode="wrap")
    @classmethod
    def _is_of_an_image(cls, given: Any, parse: Any) -> tuple[int, ...]:
        shape = parse(given) if isinstance(given, list | tuple) else ()
        if len(shape) < 2 or shape[2:] not in ((), (1,), (3,)):
            raise ValueError(
                "should be the height and the width, like [28, 28], or for colour [32, 32, 3]"
            )
        if max(shape) > MAX_SIDE:
            raise ValueError(f"images have at most {MAX_SIDE} pixels a side; scale them down")
        return shape

    @property
    def chw(self) -> tuple[int, int, int]:
        """Channels, height and width: the order in which `pixels` holds an image."""
        height, width, channels = (*self.shape, 1)[:3]
        return channels, height, width


class ImageDataset(RecordDataset, ImageFormat):
    """A data set of images of one size, each with a label to predict."""

    shown_keys = (*RecordDataset.shown_keys, "shape")
    sibling_files = "*ubyte*"  # the labels of an IDX file

    kind: Literal["images"]
    labels: Location | None = None  # a table with `file`, `label`, and any unit and groups
    encoding: Encoding | None = None  # of that table
    keep: Annotated[dict[ClassName, Share], _ForAllClasses] = Field(default_factory=dict)
    padding: Decay = 0
    rotation: Degrees = 0

    @model_validator(mode="after")
    def _finds_its_columns(self) -> Self:
        if (self.unit or self.inline_groups) and not self.labels:
            raise ValueError(
                "`unit` and `group` name columns of a table; give it in `labels`, with a row for "
                "each image and the columns `file` and `label`"
            )
        return self

    @model_validator(mode="after")
    def _alters_only_public_data(self) -> Self:
        for key in ("keep", "padding", "rotation"):
            if getattr(self, key) and not self.public:
                raise ValueError(f"`{key}` is for studies on data with `public: true`; remove it")
        known = {fold_label(name) for name in (*self.classes, OTHERS)}
        for name in self.keep:
            if fold_label(name) not in known:
                raise ValueError(f"`keep` has {name!r}; name one of `classes`, or `{OTHERS}`")
        return self

    def is_as_voted(self, key: str, value: Any, answers: Mapping[str, Any]) -> bool:
        if key != "shape":
            return super().is_as_voted(key, value, answers)
        # Every image has this height and width, so only the colours are voted on.
        return bool(answers) and answers.get("colours") in (None, "colour" if value[2:] else "grey")

    @property
    def format(self) -> ImageFormat:
        return ImageFormat(**{key: getattr(self, key) for key in ImageFormat.model_fields})

    @property
    def kept_shares(self) -> tuple[float, ...]:
        """The share of each class's training records that is kept."""
        shares = {fold_label(name): share for name, share in self.keep.items()}
        return tuple(shares.get(fold_label(name), shares.get(OTHERS, 1)) for name in self.classes)

    @property
    def paths(self) -> tuple[str, ...]:
        return (*super().paths, self.labels) if self.labels else super().paths


SETTINGS = ImageDataset
