"""The workloads by name. No other module outside a workload's own folder names one."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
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
        takes_factories: Whether it also trains a user's own `package.module:factory`.
    """

    name: str
    kinds: Mapping[str, tuple[str, str]]
    metrics: str
    report: str
    commands: tuple[str, ...] = ()
    takes_factories: bool = False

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


def find_workload(name: str) -> WorkloadSpec:
    """The workload that a value of `workload:` names. An unknown name is an error."""
    from dplib.params.fields import suggest

    for spec in all_workloads():
        if spec.name == name.lower() or (spec.takes_factories and is_factory(name)):
            return spec
    choices = [*WORKLOADS, "package.module:factory"]
    raise InputError(f"there is no workload {name.lower()!r}; {suggest(name.lower(), choices)}")


def workload_of(dataset: "BaseDataset", experiment: "Experiment") -> "Workload[Any]":
    """The workload of an experiment."""
    workload_class = find_workload(experiment.workload).workload_class(dataset.kind)
    return workload_class.from_experiment(dataset, experiment)


def workload_from(config: Mapping[str, Any]) -> "Workload[Any]":
    """The inverse of `Workload.config`. A config with no `kind` is of the workload's first kind."""
    from dplib.params.fields import parse

    spec = find_workload(str(config.get("workload")))
    kind = str(config.get("kind", next(iter(spec.kinds))))
    return parse(spec.workload_class(kind), config, "config.json")
