"""Score a trained model on held-out units, beside the baselines and by group, and attack it."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from dplib.evaluation.fairness import Fairness
from dplib.evaluation.group_gradients import Gauge, add_gradients, add_ratios, sample_groups
from dplib.evaluation.repeats import spread
from dplib.files import read_json, write_json
from dplib.privacy.clipping import keep_freed_memory
from dplib.stages.plan import planned
from dplib.stages.trained import THRESHOLD, WEIGHTS, Subject, read_run, repeat_folders
from dplib.stages.unreadable import why_held_back
from dplib.training.loop import resolve_device
from dplib.training.workload import Evaluated, Sides, Workload
from dplib.workspace.paths import out


def evaluate(name: str) -> None:
    """Write out/evaluate/NAME."""
    if why_held_back(name):
        for file in Evaluated._fields:
            write_json(out("evaluate", name) / f"{file}.json", {})
        return
    keep_freed_memory()
    subject, run = Subject(planned(), name), read_run(name)
    experiment, workload, sides = subject.experiment, subject.workload(), subject.sides()
    models = (_trained(workload, folder) for folder in repeat_folders(name))
    device, public = resolve_device(experiment.runtime.device), subject.dataset.public
    repeats = [*workload.evaluate(models, sides, experiment.evaluation, device, public)]

    fairness = [each.fairness for each in repeats if each.fairness]
    if fairness:
        _add_gradients(fairness, subject, workload, sides)
    if (norms := getattr(subject.dataset, "feature_norms", None)) and run["mechanism"]:
        relative = run["mechanism"]["noise_multiplier"] / run["expected_batch_size"]
        for each, folder in zip(fairness, repeat_folders(name), strict=True):
            add_ratios(each, norms, relative * _clip_norms(run, folder)[-1])

    files = repeats[0]._replace(
        metrics={"epsilon": run["epsilon"]}
        | repeats[0].metrics
        | spread([each.metrics for each in repeats]),
        scores=repeats[0].scores | {"repeats": [each.metrics for each in repeats]},
        fairness=fairness or None,
        robustness=[each.robustness for each in repeats if each.robustness] or None,
    )
    for file, content in files._asdict().items():
        write_json(out("evaluate", name) / f"{file}.json", content)


def _add_gradients(
    repeats: Sequence[Fairness], subject: Subject, workload: Workload[Any], sides: Sides
) -> None:
    experiment, run = subject.experiment, read_run(subject.name)
    folders = repeat_folders(subject.name)
    federated, runtime, settings = experiment.federated, experiment.runtime, experiment.evaluation
    # A simulated client is clipped whole, and has records of every group.
    if not settings.fairness.gradient_units or (federated and federated.clients):
        return
    samples = sample_groups(
        sides["train"], repeats[0], settings.fairness.gradient_units, settings.seed
    )
    device = resolve_device(runtime.device)
    gauge = Gauge(experiment.training.clipping, federated, device, runtime.microbatch_size)
    untrained = workload.started(sides.get("public"))
    initial = {
        first: gauge.measure(partial(workload.objective, untrained), samples, first)
        for first in {_clip_norms(run, folder)[0] for folder in folders}
    }
    for fairness, folder in zip(repeats, folders, strict=True):
        first, last = _clip_norms(run, folder)
        # Opened again, since scoring may have merged its adapters.
        objective_of = partial(workload.objective, _trained(workload, folder))
        add_gradients(fairness, initial[first], gauge.measure(objective_of, samples, last))


def _trained(workload: Workload[Any], folder: Path) -> Any:
    return workload.trained((folder / WEIGHTS).read_bytes())


def _clip_norms(run: dict[str, Any], folder: Path) -> tuple[float, float]:
    """A repeat's first and last threshold. Without clipping they are infinite."""
    if run["mechanism"]:
        fixed = run["mechanism"]["clip_norm"]
    else:
        fixed = run["training"]["clip_norm"] if run["training"].get("keep_clipping") else math.inf
    course = [fixed] if fixed else read_json(folder / THRESHOLD)["clip_norm"]
    return course[0], course[-1]
