"""Score a trained model on held-out units, beside the baselines, and attack it."""

from dplib.evaluation.repeats import spread
from dplib.files import write_json
from dplib.privacy.clipping import keep_freed_memory
from dplib.training.loop import resolve_device
from dplib.workspace.paths import out
from tasks.plan import planned
from tasks.trained import WEIGHTS, Subject, read_run, repeat_folders


def main(name: str) -> None:
    keep_freed_memory()
    subject = Subject(planned(), name)
    experiment, workload = subject.experiment, subject.workload()
    models = (workload.trained((folder / WEIGHTS).read_bytes()) for folder in repeat_folders(name))
    device, public = resolve_device(experiment.runtime.device), subject.dataset.public
    repeats = [*workload.evaluate(models, subject.sides(), experiment.evaluation, device, public)]

    released = repeats[0]
    metrics = {"epsilon": read_run(name)["epsilon"]} | released.metrics
    metrics |= spread([each.metrics for each in repeats])
    for file, content in released._replace(metrics=metrics)._asdict().items():
        write_json(out("evaluate", name) / f"{file}.json", content)
