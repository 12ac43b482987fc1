"""Find a workload from an experiment's settings, or from a release's config."""

from typing import Any

from dplib.params.datasets import BaseDataset
from dplib.params.experiments import Experiment
from dplib.params.loading import parse
from dplib.workloads.base import Workload

# Any other is the user's own code.
BUILT_IN = ("diffusion", "synthesis", "generation", "classification")


def workload_of(dataset: BaseDataset, experiment: Experiment) -> Workload[Any]:
    """The workload of an experiment."""
    return _class_of(experiment.workload, dataset.kind).of(dataset, experiment)


def workload_from(config: dict[str, Any]) -> Workload[Any]:
    """The inverse of `Workload.config`."""
    return parse(_class_of(config.get("workload"), config.get("kind")), config, "config.json")


def _class_of(name: object, kind: object) -> type[Workload[Any]]:
    """Only the workloads of arrays have their data's kind in their config."""
    if kind == "images":
        from dplib.workloads.classification.images.workload import ImageWorkload

        return ImageWorkload
    if kind == "two_patch":
        from dplib.workloads.classification.images.two_patch import TwoPatchWorkload

        return TwoPatchWorkload
    if kind == "table":
        from dplib.workloads.classification.table import TableWorkload

        return TableWorkload
    if name == "generation":
        from dplib.workloads.generation.workload import GenerationWorkload

        return GenerationWorkload
    if name == "classification":
        from dplib.workloads.classification.text.workload import ClassificationWorkload

        return ClassificationWorkload
    if name == "synthesis":
        from dplib.workloads.synthesis.workload import SynthesisWorkload

        return SynthesisWorkload
    from dplib.workloads.diffusion.workload import SeriesWorkload

    return SeriesWorkload
