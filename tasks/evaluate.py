"""Score a trained model on held-out units, beside the baselines, and attack it."""

from dplib.evaluation import membership
from dplib.files import write_json
from dplib.privacy.clipping import keep_freed_memory
from dplib.series.evaluation import evaluate, headline
from dplib.series.fans import fans
from dplib.training.loop import resolve_device
from dplib.workspace.paths import out
from tasks.plan import planned
from tasks.trained import Subject, read_run


def main(name: str) -> None:
    keep_freed_memory()
    subject, folder = Subject(planned(), name), out("evaluate", name)
    settings = subject.experiment.evaluation
    device = resolve_device(subject.experiment.runtime.device)
    workload, model = subject.trained()
    untrained = workload.build()
    forecasters = [
        workload.forecaster(m, settings.sampling_steps, device) for m in (model, untrained)
    ]
    train, test = subject.panel("train"), subject.panel("test")

    scores = evaluate(forecasters[0], forecasters[1], train, test, settings)
    members, others = (
        membership.unit_scores(workload.objective(model, panel), untrained.module, device)
        for panel in (train, test)
    )
    write_json(folder / "scores.json", scores)
    write_json(folder / "membership.json", membership.attack(members, others))
    write_json(folder / "fans.json", fans(forecasters[0], test if subject.dataset.public else None))
    write_json(folder / "metrics.json", {"epsilon": read_run(name)["epsilon"]} | headline(scores))
