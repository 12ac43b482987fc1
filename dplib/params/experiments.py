"""What every entry of the `experiments` block of params.yaml has, whatever its workload."""

from abc import abstractmethod
from typing import Annotated, Self

from pydantic import Field, model_validator

from dplib.params.fields import Count, Name, Positive, Seed, Settings
from dplib.params.training import PrivacyOrNone, Runtime, Training


class TransformerSize(Settings):
    """What every transformer that dplib builds is sized by. Each gives its own defaults."""

    width: Count
    depth: Count
    heads: Count

    @model_validator(mode="after")
    def _heads_share_the_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError("width should be a multiple of heads")
        return self


class Publication(Settings):
    """What goes into the release beside the model."""

    metrics_epsilon: Positive | None = None
    metrics_cap: Positive = 1.0


class Experiment(Settings):
    """One training, perhaps repeated, and its evaluation."""

    dataset: Name
    workload: str
    privacy: PrivacyOrNone
    seed: Seed = 0
    repeats: Annotated[Count, Field(le=100)] = 1
    extends: Name | None = None
    study: Name | None = None
    training: Training = Training()
    runtime: Runtime = Runtime()
    release: Publication = Publication()

    @abstractmethod
    def check_data(self, dataset: object) -> None:
        """Raise `ValueError` unless the workload can be trained on a data set of these settings."""
