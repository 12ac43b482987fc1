"""What every entry of the `experiments` block of params.yaml has, whatever its workload."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from datetime import timedelta
from itertools import chain
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from dplib.errors import InputError
from dplib.params.datasets import BaseDataset, Location
from dplib.params.fields import (
    Count,
    Name,
    Number,
    OrNone,
    Positive,
    Seed,
    Settings,
    format_duration,
    parse_duration,
    suggest,
)
from dplib.params.predictions import Predictions
from dplib.params.recipes import Recipe
from dplib.params.search import Search, candidates_of, with_candidate
from dplib.params.training import (
    NO_RULE,
    Federated,
    PrivacyOrNone,
    Runtime,
    Training,
    needs_public_records,
)
from dplib.registry import all_workloads, find_workload
from dplib.results.metrics import Metrics

Dataset = TypeVar("Dataset", bound=BaseDataset)
CountOrZero = Count | Literal[0]  # 0 turns an analysis off
Several = Annotated[Count, Field(ge=2)]


DEFAULT_PERIOD = timedelta(weeks=13)
_TWIN_OF_GIVEN_NOISE = "twin of a given noise"


def _retraining(given: Any) -> Any:
    if given is None or (word := str(given).strip().lower()) in ("stale", "never"):
        return given and word
    with suppress(InputError):
        if not (period := parse_duration(given)) % timedelta(days=1):
            return format_duration(period)
    raise ValueError("should be `stale`, `never`, or a period of days or weeks, like 30d or 13w")


Retraining = Annotated[str | None, BeforeValidator(_retraining)]


class GroupSettings(Settings):
    """How groups are compared."""

    least_units: Several = 20
    gradient_units: CountOrZero = 64


class TextGroupSettings(GroupSettings):
    """Few gradients, since each is a pass through a language model."""

    gradient_units: CountOrZero = 8


class AttackSettings(Settings):
    """Projected gradient ascent in l-infinity. The defaults suit pixels in [0, 1]."""

    records: CountOrZero = 250
    radius: Positive = 4 / 255
    steps: Count = 20
    restarts: Count = 1


class EvaluationSettings(Settings):
    """What the `evaluation` block of every workload has."""

    seed: Seed = 0
    fairness: GroupSettings = GroupSettings()


class Gate(Settings):
    """The range in which a metric has to lie, ends included."""

    at_least: Number | None = None
    at_most: Number | None = None

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.at_least is None and self.at_most is None:
            raise ValueError("give at_least, at_most or both")
        if self.at_least is not None and self.at_most is not None and self.at_least > self.at_most:
            raise ValueError("at_least is above at_most, so no model could pass")
        return self

    def failure(self, metric: str, value: float | None) -> str | None:
        """Why `value` does not pass. A metric that could not be measured never does."""
        if value is None:
            return f"{metric} could not be measured"
        if self.at_least is not None and not value >= self.at_least:
            return f"{metric} is {value:.6g}, and at least {self.at_least:g} is required"
        if self.at_most is not None and not value <= self.at_most:
            return f"{metric} is {value:.6g}, and at most {self.at_most:g} is allowed"
        return None


def failures(gates: Mapping[str, Gate], metrics: Mapping[str, float | None]) -> list[str]:
    """A line for each gate that is not passed."""
    return [line for name in gates if (line := gates[name].failure(name, metrics.get(name)))]


def check_names(gates: Mapping[str, Gate], metrics: Set[str]) -> None:
    """Refuse a gate that no training could pass, before one is paid for."""
    for name in gates.keys() - metrics:
        raise InputError(
            f"`require` names {name!r}, which this experiment does not measure; "
            f"{suggest(name, sorted(metrics))}"
        )


def parse_gates(
    given: Any, parse: Callable[[Any], dict[str, Gate]], metrics: Metrics
) -> dict[str, Gate]:
    """Read `require`. A bare number is a floor where higher is better, and otherwise a ceiling."""
    if isinstance(given, str) and given.lower() == "none":
        return {}
    if isinstance(given, dict):
        parts = {str(name).partition("/"): limit for name, limit in given.items()}
        # In `auroc/CLASS`, the class keeps its letter case.
        given = {key.lower() + slash + of: limit for (key, slash, of), limit in parts.items()}
        for name, limit in given.items():
            if not isinstance(limit, dict | Gate):
                given[name] = {_direction(name.partition("/")[0], metrics): limit}
    gates = parse(given)
    for name in gates.keys() & metrics.keys():
        highest = max(gates[name].at_least or 0, gates[name].at_most or 0)
        if metrics[name].is_share and metrics[name].higher_is_better and highest > 1:
            raise ValueError(f"{name} is a share of 1; write 90% as 0.9")
    return gates


def _direction(name: str, metrics: Metrics) -> str:
    # An arm may inherit another workload's gate. Only that arm is refused, before it is trained.
    known = chain([metrics], (spec.load_metrics() for spec in all_workloads()))
    if (metric := next((each[name] for each in known if name in each), None)) is None:
        raise ValueError(f"there is no metric {name!r}; {suggest(name, [*metrics])}")
    if (higher_is_better := metric.higher_is_better) is None:
        raise ValueError(
            f"say which way {name} should go, like {{at_least: 0.9}} or {{at_most: 0.9}}"
        )
    return "at_least" if higher_is_better else "at_most"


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
    """What goes into the release beside the model, and when it replaces the last."""

    metrics_epsilon: Positive | None = None
    metrics_cap: Positive = 1.0
    promote: Literal["unless-worse", "always"] = "unless-worse"


class NllPublication(Publication):
    """A cap that suits the NLL."""

    metrics_cap: Positive = 5.0  # nats for each record, or for each token


class Experiment(Settings):
    """One training, perhaps repeated, and its evaluation."""

    TRAINED_BY: ClassVar[str | None] = None  # the workload, where `workload` names only a factory

    dataset: Name
    workload: str
    privacy: PrivacyOrNone
    seed: Seed = 0
    repeats: Annotated[Count, Field(le=100)] = 1
    paired: bool = False
    init_from: Annotated[Location | None, OrNone] = None
    retrain: Retraining = None
    warm_start: bool = False
    extends: Name | None = None
    study: Name | None = None
    federated: Annotated[Federated | None, OrNone] = None
    training: Training = Training()
    # Left out of every dump while it is empty, since paid models are found by those dumps.
    search: Search = Field(default_factory=dict, exclude_if=lambda search: not search)
    runtime: Runtime = Runtime()
    evaluation: EvaluationSettings = EvaluationSettings()
    release: Publication = Publication()
    require: dict[str, Gate] = Field(default_factory=dict)
    predict: Predictions = ()

    _is_twin_of_given_noise: bool = False

    @field_validator("require", mode="wrap")
    @classmethod
    def _gates_follow_the_metrics(cls, given: Any, parse: Any, info: ValidationInfo) -> Any:
        if "workload" not in info.data:  # its mistake is reported already
            return {}
        spec = find_workload(cls.TRAINED_BY or info.data["workload"])
        return parse_gates(given, parse, spec.load_metrics())

    @property
    def metrics(self) -> Metrics:
        """The metrics of its workload."""
        return find_workload(self.TRAINED_BY or self.workload).load_metrics()

    @property
    def has_given_noise(self) -> bool:
        """Whether its epsilon follows from its noise, so that each paid statistic raises it."""
        return self._is_twin_of_given_noise or bool(self.privacy and self.privacy.noise_multiplier)

    def model_post_init(self, context: Any) -> None:
        self._is_twin_of_given_noise = context == _TWIN_OF_GIVEN_NOISE

    def as_twin_of(self, arm: "Experiment") -> Self:
        """The same experiment without privacy, with the default model of the `arm` it extends."""
        if not arm.has_given_noise:
            return self
        given = self.model_dump(mode="json", exclude_unset=True)
        return self.model_validate(given, context=_TWIN_OF_GIVEN_NOISE)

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

    def retraining(self, dataset: BaseDataset) -> timedelta | Literal["stale", "never"]:
        """When a model of private data is replaced, if no setting changes."""
        if self.retrain == "never" or (not self.retrain and dataset.has_fixed_dates):
            return "never"
        if self.retrain == "stale":  # an arm without privacy has no release to check
            return "stale" if self.privacy else DEFAULT_PERIOD
        return parse_duration(self.retrain) if self.retrain else DEFAULT_PERIOD

    def reads_public(self, dataset: BaseDataset) -> bool:
        """Whether the trained weights depend on the data set's public records."""
        # A searched clip norm is a number, and so takes the place of `auto` and its rule.
        training = with_candidate(self.training, candidates_of(self.search)[0])
        return bool(self.privacy) and training.rule(dataset.has_public) == "dp_lac"

    @property
    def reads_covariates(self) -> bool:
        """Whether the trained weights depend on the data set's covariates."""
        return False

    def sees(self, dataset: Dataset) -> Dataset:
        """The data set without what this model never reads, so that such keys retrain nothing."""
        return dataset if self.reads_covariates else dataset.without_covariates()

    def check_sources(self, dataset: BaseDataset, has_units: bool) -> None:
        """Raise `ValueError` unless the data set has the clients and public records needed."""
        if self.privacy and self.training.threshold.rule == "dp_lac" and not dataset.has_public:
            raise ValueError(needs_public_records("name it in the data set's `public_path`"))
        if self.paired and not dataset.public:
            raise ValueError(
                "`paired` gives arms the same noise, which protects nobody; remove it, or compare "
                "them on public or simulated data"
            )
        stays_held_out = dataset.unit and dataset.held_out_units
        if self.retrain == "stale" and not (dataset.public or stays_held_out):
            raise ValueError(
                "`retrain: stale` is paid for by units that stay held out from one export to the "
                "next, which needs their ids in `unit` and no `test_path`; or else give a period, "
                "like `retrain: 13w`"
            )
        if self.search:
            self._check_search(dataset)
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

    def _check_search(self, dataset: BaseDataset) -> None:
        if dataset.is_one_series:
            raise ValueError(
                "`search` is scored by held-out units, and a single series has none; write "
                "`search: none`, and compare settings on public or simulated data"
            )
        if self.runtime.processes > 1:
            raise ValueError("`search` runs in one process; remove `runtime.processes`")

    def take_defaults(self, dataset: BaseDataset) -> None:
        """Fill in the keys that were left out, where their defaults follow the data set's."""

    def with_earlier_defaults(self) -> Self:
        """The experiment as the dplib before recipes read it, for a training that began then."""
        earlier = self.model_copy()
        vars(earlier)["training"] = self.training.with_earlier_clipping()
        return earlier

    def recipe(self, units: float, mu: float) -> Recipe:
        """The `training` defaults for about `units` training units and a budget of `mu`.

        `mu` is the Gaussian-DP parameter of the budget: 0.24 at epsilon 1, 0.65 at 3 and 1.5 at 8.
        Federated training has no recipe. Nor has a given noise multiplier, since other steps or
        batches would change its epsilon.
        """
        return Recipe()

    @abstractmethod
    def check_data(self, dataset: Any) -> None:
        """Raise `ValueError` unless the workload can be trained on a data set of these settings."""
