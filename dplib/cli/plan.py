"""Commands about the next run: what it would cost, and making it train again."""

import shutil
import textwrap
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dplib.cli.output import AsJson, show
from dplib.errors import InputError

if TYPE_CHECKING:
    from dplib.params.loading import Params
    from dplib.stages.preview import Preview

_STATES = {
    "new": "would be trained",
    "unfinished": "would continue a training that is paid for",
    "shared": "would get the model of an experiment above",
    "trained": "is trained already",
    "refused": "would be refused",
}


def plan(as_json: AsJson = False) -> None:
    """Show what the next run would train, whom it protects, and what it costs. Spend nothing."""
    from dplib.stages.preview import open_stored, preview

    with open_stored() as stored:
        experiments = {each.name: _figures(stored.params, each) for each in preview(stored)}
        unread = [*stored.unreadable()]
    if as_json:
        show({"experiments": experiments, "unread_datasets": unread}, as_json)
        return
    width = min(shutil.get_terminal_size((100, 24)).columns, 100)
    for name, figures in experiments.items():
        print(f"{name}, on {figures['dataset']}, {_STATES[figures['state']]}")
        for label, text in _lines(figures):
            first = f"  {label:<10}"
            print(textwrap.fill(text, width, initial_indent=first, subsequent_indent=" " * 12))
        print()
    states = [figures["state"] for figures in experiments.values()]
    counts = ", ".join(f"{states.count(state)} {state}" for state in _STATES if state in states)
    print(f"Experiments: {counts or 'none'}. Nothing was trained or charged.")


def retrain(
    experiment: Annotated[str, typer.Argument(help="An experiment's name in params.yaml.")],
) -> None:
    """Make a training due, so that the next `dvc repro` pays for a new model."""
    from dplib.params.fields import suggest
    from dplib.stages.preview import open_stored, preview
    from dplib.workspace.stamp import read_stamp

    with open_stored() as stored:
        if experiment not in (names := [*stored.params.experiments]):
            raise InputError(f"there is no experiment {experiment!r}; {suggest(experiment, names)}")
        found = preview(stored)[names.index(experiment)]
        if found.models:
            stored.retrain[experiment] = sorted(
                {*stored.retrain.get(experiment, ()), *found.models}
            )
            found = preview(stored)[names.index(experiment)]
        if found.refusal:
            raise InputError(f"{experiment} cannot be trained again: {found.refusal}")
        read_stamp().model_copy(update={"retrain": stored.retrain}).write()
        cost = dict(_lines(_figures(stored.params, found)))["Cost"]
    print(f"A training of {experiment} is due. The next `dvc repro` will be charged {cost}.")


def _figures(params: "Params", found: "Preview") -> dict[str, Any]:
    from dplib.privacy.statement import exact_sum
    from dplib.report.descriptions import meaning, unit_of, who_is_protected
    from dplib.report.findings import preflight_findings

    experiment, run = params.experiments[found.name], found.run
    dataset, mechanism = params.datasets[experiment.dataset], run and run.mechanism
    delta = run.delta if run else None
    worth = meaning(found.epsilon, delta) if found.epsilon is not None and delta else ()
    findings = (
        preflight_findings(dataset, experiment, run, found.epsilon, found.warnings) if run else []
    )
    return {
        "dataset": experiment.dataset,
        "state": found.state,
        "refusal": found.refusal,
        "unit": unit_of(run) if run and mechanism else None,
        "protected": "; ".join(filter(None, who_is_protected(run))) if run else None,
        "epsilon": found.epsilon,
        "delta": delta,
        "meaning": ": ".join(filter(None, worth)) or None,
        "noise_multiplier": mechanism and mechanism.noise_multiplier,
        "last_noise_multiplier": mechanism and mechanism.last_noise_multiplier,
        "sample_rate": mechanism and mechanism.sample_rate,
        "steps": mechanism.steps if mechanism else experiment.training.steps,
        "repeats": experiment.repeats,
        "metrics_epsilon": found.metrics_epsilon,
        "charges": [
            {"kind": cost.kind, "epsilon": cost.epsilon, "delta": cost.delta}
            for cost in found.charges
        ],
        "cost": {
            key: exact_sum([getattr(cost, key) for cost in found.charges])
            for key in ("epsilon", "delta")
        },
        "left": found.left,
        "findings": [each.kind._asdict() | {"evidence": each.evidence} for each in findings],
    }


def _lines(figures: dict[str, Any]) -> list[tuple[str, str]]:
    from dplib.report.descriptions import count, describe_room

    lines = [("Protects", figures["protected"])] if figures["protected"] else []
    if figures["epsilon"] is not None:
        noise = "multiplier {noise_multiplier:g}".format(**figures)
        if last := figures["last_noise_multiplier"]:
            noise += f", falling to {last:g},"
        steps = count(figures["steps"], "step")
        lines += [
            ("Epsilon", "{epsilon:g} at delta {delta:g}, {meaning}".format(**figures)),
            ("Noise", f"{noise} over {steps}, at a sampling rate of {figures['sample_rate']:.4g}"),
        ]
    kinds, cost = [each["kind"] for each in figures["charges"]], _amount(figures["cost"])
    paid_for = [count(kinds.count("training"), "training")] * ("training" in kinds)
    paid_for += ["the published metrics"] * ("metrics" in kinds)
    lines.append(("Cost", f"{cost}, for {' and '.join(paid_for)}" if kinds else "nothing"))
    if not (left := figures["left"]):
        lines.append(("Left", "no limit, since the data is declared public"))
    elif left["runs"] is None:
        lines.append(("Left", f"epsilon {left['epsilon']:g}"))
    else:
        lines.append(("Left", describe_room(left["runs"])))
    if figures["refusal"]:
        lines.append(("Refusal", figures["refusal"]))
    said = ("{title}: {evidence}. {remedy}".format(**each) for each in figures["findings"])
    return lines + [("Finding", each) for each in said]


def _amount(amount: dict[str, float]) -> str:
    return "epsilon {epsilon:g} and delta {delta:g}".format(**amount)
