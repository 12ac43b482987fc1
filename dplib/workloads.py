"""Find a workload from an experiment's settings, or from a release's config."""

from typing import Any

from dplib.params.experiments import Experiment
from dplib.params.loading import parse
from dplib.training.workload import Workload

BUILT_IN = ("diffusion", "generation", "classification")  # any other is the user's own code


def workload_of(dataset: object, experiment: Experiment) -> Workload[Any]:
    """The workload of an experiment."""
    return _class_of(experiment.workload).of(dataset, experiment)


def workload_from(config: dict[str, Any]) -> Workload[Any]:
    """The inverse of `Workload.config`."""
    return parse(_class_of(config.get("workload")), config, "config.json")


def _class_of(name: object) -> type[Workload[Any]]:
    if name == "generation":
        from dplib.text.generation import GenerationWorkload

        return GenerationWorkload
    if name == "classification":
        from dplib.text.classification import ClassificationWorkload

        return ClassificationWorkload
    from dplib.series.workload import SeriesWorkload

    return SeriesWorkload
