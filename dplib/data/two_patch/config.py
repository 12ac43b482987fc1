"""The keys of simulated records of two patches."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from dplib.data.images.config import Degrees, Share
from dplib.params.datasets import ClassName, RecordDataset
from dplib.params.fields import Count, NonNegative, Probability, Seed, Settings


class TwoPatchFormat(Settings):
    """A record of two patches: one holds its class's feature, and the other Gaussian noise."""

    width: Annotated[Count, Field(gt=4, le=10_000)] = 100  # the first four are the features' axes
    noise: NonNegative = 0.2  # the standard deviation of each other coordinate
    classes: tuple[ClassName, ClassName] = ("class 1", "class 2")
    unit: None = None


class TwoPatchDataset(RecordDataset, TwoPatchFormat):
    """The simulated data of Xu and Chen (arXiv 2603.04881), which has no files and is public."""

    kind: Literal["two_patch"]
    path: Literal[""] = ""
    public: Literal[True] = True
    unit: None = None
    # Of the first class's majority and minority, then of the second's.
    norms: tuple[NonNegative, NonNegative, NonNegative, NonNegative] = (4, 2, 1.5, 0.5)
    class_share: Probability = 2 / 3  # of the first class
    majority_share: Annotated[Share, Field(gt=0)] = 2 / 3
    records: Count = 450
    test_records: Count = 250  # of each group
    rotation: Degrees = 0
    seed: Seed = 0

    @model_validator(mode="before")
    @classmethod
    def _has_no_files(cls, given: Any) -> Any:
        for key in ("path", "test_path", "public_path", "group_path", "group", "split", "budget"):
            if isinstance(given, dict) and given.get(key):
                raise ValueError(f"two_patch data is simulated and public; remove `{key}`")
        return given

    @model_validator(mode="after")
    def _fits_in_memory(self) -> Self:
        if self.width * (self.records + 4 * self.test_records + (self.public_records or 0)) > 1e8:
            raise ValueError(
                "that is over 100 million values a patch; lower `width` or the records"
            )
        return self

    @property
    def format(self) -> TwoPatchFormat:
        return TwoPatchFormat(**{key: getattr(self, key) for key in TwoPatchFormat.model_fields})

    @property
    def groups(self) -> tuple[str, ...]:
        """A record's group is its feature."""
        return ("feature",)

    @property
    def feature_names(self) -> list[str]:
        """The group of each of the four axes."""
        return [f"{name} {rank}" for name in self.classes for rank in ("majority", "minority")]

    @property
    def feature_norms(self) -> dict[str, float]:
        """The norm of each group's feature. With a majority share of 1 there are no minorities."""
        norms = [*zip(self.feature_names, self.norms, strict=True)]
        return dict(norms[::2] if self.majority_share == 1 else norms)

    @property
    def training_share(self) -> float:
        """The test records are drawn apart."""
        return 1.0


SETTINGS = TwoPatchDataset
