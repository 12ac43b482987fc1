"""What every entry of the `experiments` block of params.yaml has, whatever its workload."""

from abc import abstractmethod
from typing import Annotated, Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from dplib.params.datasets import BaseDataset, Location
from dplib.params.evaluation import EvaluationSettings
from dplib.params.fields import Count, Name, OrNone, Positive, Seed, Settings
from dplib.params.gates import Gate, parse_gates
from dplib.params.training import (
    NO_RULE,
    Federated,
    PrivacyOrNone,
    Runtime,
    Training,
    needs_public_records,
)
from dplib.registry import find_workload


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


class NllPublication(Publication):
    """A cap that suits the NLL."""

    metrics_cap: Positive = 5.0  # nats for each record, or for each token


class Experiment(Settings):
    """One training, perhaps repeated, and its evaluation."""

    dataset: Name
    workload: str
    privacy: PrivacyOrNone
    seed: Seed = 0
    repeats: Annotated[Count, Field(le=100)] = 1
    paired: bool = False
    init_from: Annotated[Location | None, OrNone] = None
    extends: Name | None = None
    study: Name | None = None
    federated: Annotated[Federated | None, OrNone] = None
    training: Training = Training()
    runtime: Runtime = Runtime()
    evaluation: EvaluationSettings = EvaluationSettings()
    release: Publication = Publication()
    require: dict[str, Gate] = Field(default_factory=dict)

    @field_validator("require", mode="wrap")
    @classmethod
    def _gates_follow_the_metrics(cls, given: Any, parse: Any, info: ValidationInfo) -> Any:
        if "workload" not in info.data:  # its mistake is reported already
            return {}
        return parse_gates(given, parse, find_workload(info.data["workload"]).load_metrics())

    @property
    def averages_updates(self) -> bool:
        """Whether this is federated averaging, in which the server's rate of 1 has a meaning."""
        return self.federated is not None and self.training.optimizer == "sgd"

    @model_validator(mode="after")
    def _federated_defaults(self) -> Self:
        vars(self)["training"] = self.training.serving(self.federated)
        if self.privacy and self.training.has_unread_options:
            raise ValueError(NO_RULE)
        if not self.privacy and self.training.keep_clipping and self.training.clip_norm == "auto":
            raise ValueError("`training.keep_clipping` needs a number in `training.clip_norm`")
        return self

    @property
    def starts(self) -> list[str]:
        """The folders, or names on the hub, of the models that it builds on."""
        return [self.init_from] if self.init_from else []

    def reads_public(self, dataset: BaseDataset) -> bool:
        """Whether the trained weights depend on the data set's public records."""
        return bool(self.privacy) and self.training.rule(dataset.has_public) == "dp_lac"

    def check_sources(self, dataset: BaseDataset, has_units: bool) -> None:
        """Raise `ValueError` unless the data set has the clients and public records needed."""
        if self.privacy and self.training.threshold.rule == "dp_lac" and not dataset.has_public:
            raise ValueError(needs_public_records("name it in the data set's `public_path`"))
        if self.paired and not dataset.public:
            raise ValueError(
                "`paired` gives arms the same noise, which protects nobody; remove it, or compare "
                "them on public or simulated data"
            )
        if self.federated is None:
            return
        if self.federated.clients and has_units:
            raise ValueError("each `unit` of the data set is a client; remove `federated.clients`")
        if not has_units and not dataset.public:
            raise ValueError(
                "a made-up client protects nobody, so private data is never split into clients; "
                "name the column that says whose a record is in the data set's `unit`"
            )
        if not has_units and not self.federated.clients:
            raise ValueError(
                "name the column of clients in the data set's `unit`, or split the records among "
                "simulated ones, like `federated: {clients: 1000}`"
            )

    def take_defaults(self, dataset: BaseDataset) -> None:
        """Fill in the keys that were left out, where their defaults follow the data set's."""

    @abstractmethod
    def check_data(self, dataset: Any) -> None:
        """Raise `ValueError` unless the workload can be trained on a data set of these settings."""
