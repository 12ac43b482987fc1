"""Score a trained model on held-out units, beside the baselines and by group, and attack it."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from pydantic_core import to_jsonable_python

from dplib.data import Splits
from dplib.evaluation.fairness import GradientMeter, add_gradients, add_ratios, sample_groups
from dplib.files import keep_freed_memory, read_json, write_json
from dplib.results.evaluation import Fairness, MetricValues
from dplib.results.run import RunRecord
from dplib.stages.monitor import source_of
from dplib.stages.plan import planned
from dplib.stages.trained import THRESHOLD, WEIGHTS, ExperimentContext, read_run, repeat_folders
from dplib.stages.unreadable import why_held_back
from dplib.training.devices import resolve_device
from dplib.workloads.base import Workload
from dplib.workspace.paths import out

_FILES = ("metrics", "scores", "examples", "membership", "fairness", "robustness")


def evaluate(name: str) -> None:
    """Write out/evaluate/NAME."""
    if why_held_back(name):
        for file in _FILES:
            write_json(out("evaluate", name) / f"{file}.json", {})
        return
    keep_freed_memory()
    context, run = ExperimentContext(planned(), name), read_run(name)
    experiment, workload, splits = context.experiment, context.workload(), context.splits()
    models = (_trained(workload, folder) for folder in repeat_folders(name))
    device, public = resolve_device(experiment.runtime.device), context.dataset.public
    repeats = [*workload.evaluate(models, splits, experiment.evaluation, device, public)]

    fairness = [each.fairness for each in repeats if each.fairness]
    if fairness:
        _add_gradients(fairness, context, workload, splits)
    if (norms := getattr(context.dataset, "feature_norms", None)) and run.mechanism:
        relative = run.mechanism.noise_multiplier / run.expected_batch_size
        for each, folder in zip(fairness, repeat_folders(name), strict=True):
            add_ratios(each, norms, relative * _clip_norms(run, folder)[-1])

    first, metrics = repeats[0], [each.metrics for each in repeats]
    first.scores.repeats, first.scores.source = metrics, source_of(run.id, experiment.dataset)
    first.scores.has_newer_data = context.present_digest() != run.data_digest
    contents = (
        {"epsilon": run.epsilon} | first.metrics | spread(metrics),
        first.scores.model_dump(exclude={"examples"}),
        first.scores.examples,
        # Units and readings that came after the training would pass for members.
        None if first.scores.has_newer_data else first.membership,
        fairness or None,
        [each.robustness for each in repeats if each.robustness] or None,
    )
    for file, content in zip(_FILES, contents, strict=True):
        plain = to_jsonable_python(content, inf_nan_mode="null")
        write_json(out("evaluate", name) / f"{file}.json", plain)


def spread(repeats: Sequence[MetricValues]) -> MetricValues:
    """`NAME_mean` and `NAME_sd` of each figure that every one of several repeats has."""
    if len(repeats) < 2:
        return {}
    figures: MetricValues = {"repeats": len(repeats)}
    for name in repeats[0]:
        values = [value for each in repeats if (value := each.get(name)) is not None]
        if len(values) == len(repeats):
            figures |= {f"{name}_mean": fmean(values), f"{name}_sd": stdev(values)}
    return figures


def _add_gradients(
    repeats: Sequence[Fairness], context: ExperimentContext, workload: Workload[Any], splits: Splits
) -> None:
    experiment, run = context.experiment, read_run(context.name)
    folders = repeat_folders(context.name)
    federated, runtime, settings = experiment.federated, experiment.runtime, experiment.evaluation
    # A simulated client is clipped whole, and has records of every group.
    if not settings.fairness.gradient_units or (federated and federated.clients):
        return
    samples = sample_groups(
        splits["train"], repeats[0], settings.fairness.gradient_units, settings.seed
    )
    device = resolve_device(runtime.device)
    meter = GradientMeter(run.training.clipping, federated, device, runtime.microbatch_size)
    untrained = workload.initial_model(splits.get("public"))
    initial = {
        first: meter.measure(partial(workload.objective, untrained), samples, first)
        for first in {_clip_norms(run, folder)[0] for folder in folders}
    }
    for fairness, folder in zip(repeats, folders, strict=True):
        first, last = _clip_norms(run, folder)
        # Opened again, since scoring may have merged its adapters.
        objective_of = partial(workload.objective, _trained(workload, folder))
        add_gradients(fairness, initial[first], meter.measure(objective_of, samples, last))


def _trained(workload: Workload[Any], folder: Path) -> Any:
    return workload.from_weights((folder / WEIGHTS).read_bytes())


def _clip_norms(run: RunRecord, folder: Path) -> tuple[float, float]:
    """A repeat's first and last threshold. Without clipping they are infinite."""
    if run.mechanism and not run.clip_norm:
        first, *_, last = read_json(folder / THRESHOLD)["clip_norm"]
        return first, last
    return (fixed := run.clip_norm or math.inf), fixed
