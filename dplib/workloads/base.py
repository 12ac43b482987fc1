"""What the pipeline asks of every workload."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torch import nn

from dplib.data import Split, Splits
from dplib.params.datasets import CIRCUMSTANCES
from dplib.params.fields import Settings
from dplib.privacy.mechanism import Spacing
from dplib.registry import spec_of
from dplib.report.card import Usage
from dplib.results.evaluation import Evaluation, WeekScores
from dplib.results.run import RunFacts
from dplib.training.objective import Objective
from dplib.training.weights import WEIGHTS, load_weights, weights_bytes
from dplib.workloads.common.applying import spelling_keys
from dplib.workloads.common.predictor import Predictor, RecordOptions, Request

Columns = dict[str, Any]  # each one's type in polars
Spent = tuple[float, float]  # epsilon and delta
WeekScorer = Callable[[date], WeekScores | None]  # from a Monday; None if the week has too little


class Built(Protocol):
    """A module, with whatever else its workload needs to use it."""

    @property
    def module(self) -> nn.Module: ...


Model = TypeVar("Model", bound=Built)


class UnitScores(NamedTuple):
    """A metric for each held-out unit, from that unit's data alone, and the most it counts for."""

    values: NDArray[np.float64]
    cap: float


class Workload(Settings, Generic[Model]):
    """The settings of a release's config.json, and all that follows from them.

    Each default is spelt out, so that a later dplib builds the same model. All of it comes from
    params.yaml, and none from the data.
    """

    if TYPE_CHECKING:  # each subclass declares these, since the order of its keys is stored
        workload: str
        data: Any  # a format, with `unit`
        seed: int

    COMMAND: ClassVar[str] = "predict"  # which applies its releases
    OPTIONS: ClassVar[type[Settings]] = RecordOptions  # of that command, and of `apply`
    NEEDS_DATA: ClassVar[bool] = True  # or else `apply` makes its rows from the options alone

    _cache: Path | None = None  # where results that are slow to compute may be kept; private
    _alone: bool = False  # whether each record's features are computed in a pass of their own
    _initial: bytes | None = None  # the weights of the release in `init_from`
    _spent: Spent | None = None  # by a finished training

    def with_cache(self, folder: Path, alone: bool = False) -> Self:
        """The same workload, free to keep what it computes from the records in `folder`."""
        copy = self.model_copy()
        copy._cache, copy._alone = folder, alone
        return copy

    def with_initial_weights(self, weights: bytes | None) -> Self:
        """The same workload, whose training begins at an earlier release's weights, if any."""
        copy = self.model_copy()
        copy._initial = weights
        return copy

    def with_spent(self, spent: Spent | None) -> Self:
        """The same workload, whose private baselines may spend as much as its training did."""
        copy = self.model_copy()
        copy._spent = spent
        return copy

    def with_choices(self, experiment: Any, run: RunFacts) -> Self:
        """A trained workload with those settings of its experiment that need no new training."""
        return self

    def with_dataset(self, dataset: Any) -> Self:
        """The same workload, with those settings of its data set that shape only its scores."""
        return self

    def choices(self) -> str:
        """Those settings in words, under which the ledger keeps noised `unit_scores`."""
        return ""

    def check_choices(self, experiment: Any) -> None:
        """Refuse those settings before a training is paid for, if they could not be applied."""

    def is_changed_by_choices(self, metric: str) -> bool:
        """Whether one of the `unit_scores` depends on those settings."""
        return metric == "accuracy"

    @classmethod
    def from_experiment(cls, dataset: Any, experiment: Any) -> Self:
        """The workload of an experiment."""
        given = {key: value for key, value in experiment if key in cls.model_fields}
        dataset = experiment.sees(dataset)
        workload = cls(**given | {"data": dataset.format} | cls._derived(dataset, experiment))
        return workload.with_dataset(dataset)

    @classmethod
    def _derived(cls, dataset: Any, experiment: Any) -> dict[str, Any]:
        """The settings that are not simply the experiment's key of the same name."""
        return {}

    def config(self) -> dict[str, Any]:
        """These settings as plain values."""
        return self.model_dump(mode="json")

    def form(self) -> dict[str, Any]:
        """The settings that decide which weights its model has, and whose defaults have changed."""
        return self.model_dump(include={"model", "paid_centring", "class_names"})

    def unit_facts(self) -> dict[str, Any]:
        """What the statement says of who is protected."""
        return {"unit": self.data.unit or "record"}

    @abstractmethod
    def usage(self) -> Usage:
        """What the model card says of how to use the release."""

    def caveats(self) -> tuple[str, ...]:
        """What the statement does not cover, beyond what none does."""
        return ()

    def statistics(self) -> dict[str, float]:
        """What its objective sums over the units, in order, with each one's share of the budget."""
        return {}

    def spacing(self) -> Spacing | None:
        """The windows of one series, where steps take spaced ones in place of a sample of units."""
        return None

    def build(self) -> Model:
        """The model with its initial weights, which depend on these settings alone."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.seed)
            return self._new_model()

    @abstractmethod
    def _new_model(self) -> Model:
        """A new model, from torch's global generator."""

    def pretrain(self, model: Model, public: Split | None) -> None:
        """Adapt a newly built model to the public records, if there are any, before training."""

    def initial_model(self, public: Split | None) -> Model:
        """A new model as it is when training begins."""
        if self._initial:
            return self.from_weights(self._initial)
        model = self.build()
        self.pretrain(model, public)
        return model

    @abstractmethod
    def objective(self, model: Model, table: Split) -> Objective:
        """What the training loop needs."""

    def training_objective(self, model: Model, table: Split) -> Objective:
        """The same for the split that the mechanism reads."""
        return self.objective(model, table)

    def trained_part(self, table: Split) -> Split:
        """What `training_objective` reads of the training split."""
        return table

    def check(self, model: Model, splits: Splits) -> list[str]:
        """Refuse data on which a training would be wasted, and return any warnings."""
        return []

    @abstractmethod
    def evaluate(
        self,
        models: Iterable[Model],
        splits: Splits,
        settings: Any,
        device: torch.device,
        public: bool,
    ) -> Iterator[Evaluation]:
        """Score each repeat of a training beside the baselines. `public` records may be shown."""

    @abstractmethod
    def score(self, model: Model, data: Split, settings: Any, device: torch.device) -> Evaluation:
        """The part of `evaluate` that needs no training data, on any labelled `data`.

        Baselines that `evaluate` fits to the training data are left out, or fitted to `data`.
        """

    def scoring_defaults(self, settings: Any, most_records: int) -> Any:
        """The `evaluation` settings for a file, of which the user expects every record to count."""
        has_records = "records" in type(settings).model_fields
        return settings.with_defaults(records=most_records) if has_records else settings

    def week_scorer(
        self, model: Model, data: Split, settings: Any, device: torch.device
    ) -> WeekScorer:
        """For series: a function that scores one week of `data`, and reads no more than it must."""
        raise NotImplementedError("records have no weeks")

    @abstractmethod
    def metric_names(self, dataset: Any, settings: Any) -> set[str]:
        """The metrics that `evaluate` gives under these settings, known before any training.

        One may still go without a value, as when every group is too small to judge.
        """

    @abstractmethod
    def unit_scores(
        self, model: Model, test: Split, device: torch.device, cap: float
    ) -> dict[str, UnitScores]:
        """The metrics that may be published, once they are clipped and noised."""

    def published_scores(
        self, model: Model, splits: Splits, device: torch.device, cap: float
    ) -> dict[str, UnitScores]:
        """The `unit_scores` of the model card, which may also compare the model with others."""
        return self.unit_scores(model, splits["test"], device, cap)

    @abstractmethod
    def service_losses(
        self, model: Model, test: Split, device: torch.device
    ) -> NDArray[np.float64]:
        """A loss from 0 to 1 for each held-out unit, from that unit's data alone.

        Noised sums of these decide whether a model is stale, and whether another replaces it. The
        units come in the same order for every model, with NaN for one that has nothing to score.
        """

    def task(self) -> object:
        """What two models must share for their losses to be compared."""
        return spec_of(self.config()).name, self.data.model_dump(exclude=CIRCUMSTANCES)

    def noised_gates(self, settings: Any) -> set[str]:
        """The `unit_scores` that are on the scale of the evaluation's metrics of the same names."""
        return {"accuracy", "nll", "mae", "coverage"}

    def weights(self, model: Model) -> bytes:
        """All that training can change, which is what the ledger charges for."""
        return weights_bytes(model.module)

    def from_weights(self, weights: bytes) -> Model:
        """The model with these `weights` in it."""
        model = self.build()
        load_weights(model.module, weights)
        return model

    def export(self, weights: bytes) -> tuple[dict[str, bytes], dict[str, Any]]:
        """A release's files of the model, and its config, from `weights` and nothing private."""
        return {WEIGHTS: weights}, self.config()

    def from_release(self, folder: Path) -> Model:
        """The model of a release whose hashes have been checked."""
        return self.from_weights((folder / WEIGHTS).read_bytes())

    def opened_in(self, folder: Path) -> Self:
        """The same workload, free to read the other files of the checked release in `folder`."""
        return self

    def around(self, module: nn.Module) -> nn.Module:
        """The module that a release's weights fit, given the one that the user's factory builds."""
        return module

    def predictor(
        self, folder: Path, code: str | None = None, module: nn.Module | None = None
    ) -> Predictor:
        """The release in `folder`, to be applied to files and frames.

        A model of the user's own needs the `code` that they trust to build it, as
        `package.module:factory`, or else a `module` from `around` with the release's weights.
        """
        return Predictor(folder, self)

    @abstractmethod
    def apply(self, model: Model, request: Request) -> pl.DataFrame:
        """The rows that the workload's command writes. It costs no privacy."""

    def spelling_keys(self) -> list[str]:
        """The keys in which what `apply` reads may differ from the training data."""
        return spelling_keys(self.data) if self.NEEDS_DATA else []

    @abstractmethod
    def input_columns(self) -> list[str]:
        """The columns that `apply` reads in a frame of the plainest layout."""

    @abstractmethod
    def output_columns(self) -> Columns:
        """The columns that `apply` always gives. A record's unit and kept columns follow them."""
