"""The workloads by name. No other module outside a workload's own folder names one."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from dplib.errors import InputError

if TYPE_CHECKING:
    from dplib.params.datasets import BaseDataset
    from dplib.params.experiments import Experiment
    from dplib.report.workload import WorkloadReport
    from dplib.results.metrics import Metrics
    from dplib.workloads.base import Workload

# Each is a folder in dplib/workloads with a `SPEC`. For a new data set, `init` proposes the first
# that suits it.
WORKLOADS = (
    "diffusion",
    "synthesis",
    "generation",
    "classification",
    "regression",
)


@dataclass(frozen=True)
class WorkloadSpec:
    """Where the parts of a workload are, each as `module:name` within the workload's folder.

    A part is imported when it is first needed, so checking params.yaml never loads torch.

    Attributes:
        name: What `workload:` says in params.yaml, which is also the folder's name.
        kinds: For each kind of data that it trains on, its `Experiment` and its `Workload`.
        metrics: Its `Metrics`.
        report: Its `WorkloadReport`.
        commands: The functions that it adds to the command line.
        own_models: Like `kinds`, for a user's own `package.module:factory`.
        needs_classes: Whether it takes those only on data with `classes`, or only on other data.
    """

    name: str
    kinds: Mapping[str, tuple[str, str]]
    metrics: str
    report: str
    commands: tuple[str, ...] = ()
    own_models: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    needs_classes: bool = False

    @property
    def package(self) -> str:
        return f"dplib.workloads.{self.name}"

    def experiment_class(self, kind: str) -> "type[Experiment]":
        return self._load(self._classes(kind)[0])

    def workload_class(self, kind: str) -> "type[Workload[Any]]":
        return self._load(self._classes(kind)[1])

    def load_metrics(self) -> "Metrics":
        return self._load(self.metrics)

    def load_report(self) -> "WorkloadReport[Any]":
        return self._load(self.report)()

    def load_commands(self) -> list[Callable[..., None]]:
        return [self._load(command) for command in self.commands]

    def _classes(self, kind: str) -> tuple[str, str]:
        if kind not in self.kinds:
            raise InputError(f"{self.name} needs a data set of `kind: {' | '.join(self.kinds)}`")
        return self.kinds[kind]

    def _load(self, part: str) -> Any:
        return resolve_name(f"{self.package}.{part}")


def all_workloads() -> list[WorkloadSpec]:
    """Every workload, in the order of `WORKLOADS`."""
    return [resolve_name(f"dplib.workloads.{name}:SPEC") for name in WORKLOADS]


def workloads_for(kind: str) -> list[WorkloadSpec]:
    """The workloads that train on a kind of data."""
    return [spec for spec in all_workloads() if kind in spec.kinds]


def is_factory(workload: str) -> bool:
    """Whether a value of `workload:` names the user's own code."""
    return bool(re.fullmatch(r"\w+(\.\w+)*:\w+", workload))


def find_workload(name: str, kind: str = "series", has_classes: bool = False) -> WorkloadSpec:
    """The workload that a value of `workload:` names. An unknown name is an error.

    A factory is trained by the workload that suits its data, whose `own_models` are then its
    `kinds`. `spec_of` and `Experiment.metrics` know the data.
    """
    from dplib.params.fields import suggest

    if is_factory(name):
        for spec in all_workloads():
            if kind in spec.own_models and spec.needs_classes == has_classes:
                return replace(spec, kinds=spec.own_models)
        kinds = dict.fromkeys(kind for spec in all_workloads() for kind in spec.own_models)
        raise InputError(f"a model of your own needs a data set of `kind: {' | '.join(kinds)}`")
    if name.lower() in WORKLOADS:
        return all_workloads()[WORKLOADS.index(name.lower())]
    choices = [*WORKLOADS, "package.module:factory"]
    raise InputError(f"there is no workload {name.lower()!r}; {suggest(name.lower(), choices)}")


def spec_for(name: str, dataset: "BaseDataset") -> WorkloadSpec:
    """The workload that a value of `workload:` names for a data set."""
    return find_workload(name, dataset.kind, bool(getattr(dataset, "classes", None)))


def spec_of(config: Mapping[str, Any]) -> WorkloadSpec:
    """The workload that a `Workload.config` belongs to."""
    has_classes = isinstance(data := config.get("data"), Mapping) and bool(data.get("classes"))
    return find_workload(
        str(config.get("workload")), str(config.get("kind", "series")), has_classes
    )


def workload_of(dataset: "BaseDataset", experiment: "Experiment") -> "Workload[Any]":
    """The workload of an experiment."""
    workload_class = spec_for(experiment.workload, dataset).workload_class(dataset.kind)
    return workload_class.from_experiment(dataset, experiment)


def workload_from(config: Mapping[str, Any]) -> "Workload[Any]":
    """The inverse of `Workload.config`. A config with no `kind` is of the workload's first kind."""
    from dplib.params.fields import parse

    spec = spec_of(config)
    kind = str(config.get("kind", next(iter(spec.kinds))))
    return parse(spec.workload_class(kind), config, "config.json")
