"""The command that says what a run would cost, before any budget is spent."""

import shutil
import textwrap
from typing import TYPE_CHECKING, Any

from dplib.cli.output import AsJson, show

if TYPE_CHECKING:
    from dplib.params.loading import Params
    from dplib.workspace.preview import Preview

_STATES = {
    "new": "would be trained",
    "unfinished": "would continue a training that is paid for",
    "trained": "is trained already",
    "refused": "would be refused",
}


def plan(as_json: AsJson = False) -> None:
    """Show what the next run would train, whom it protects, and what it costs. Spend nothing."""
    from dplib.params.loading import load_params
    from dplib.workspace.paths import out
    from dplib.workspace.preview import preview

    params = load_params()
    experiments = {each.name: _figures(params, each) for each in preview(params)}
    unread = [
        name
        for name, dataset in params.datasets.items()
        if dataset.budget and not out("ingest", name).is_dir()
    ]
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
    if unread:
        note = "If their records prove to be those of other data here, they will share its budget."
        print(textwrap.fill(f"Not read yet: {', '.join(unread)}. {note}", width))
    states = [figures["state"] for figures in experiments.values()]
    counts = ", ".join(f"{states.count(state)} {state}" for state in _STATES if state in states)
    print(f"Experiments: {counts or 'none'}. Nothing was trained or charged.")


def _figures(params: "Params", found: "Preview") -> dict[str, Any]:
    from dplib.privacy.statement import exact_sum
    from dplib.report.findings import foreseen
    from dplib.report.protection import meaning, unit_of, who_is_protected

    experiment, run = params.experiments[found.name], found.run or {}
    dataset, mechanism = params.datasets[experiment.dataset], run.get("mechanism") or {}
    findings = foreseen(dataset, experiment, run, found.epsilon, found.warnings) if run else []
    return {
        "dataset": experiment.dataset,
        "state": found.state,
        "refusal": found.refusal,
        "unit": unit_of(run) if mechanism else None,
        "protected": "; ".join(filter(None, who_is_protected(run))) if run else None,
        "epsilon": found.epsilon,
        "delta": run.get("delta"),
        "meaning": None if found.epsilon is None else meaning(found.epsilon, run["delta"]),
        "noise_multiplier": mechanism.get("noise_multiplier"),
        "last_noise_multiplier": mechanism.get("last_noise_multiplier"),
        "sample_rate": mechanism.get("sample_rate"),
        "steps": mechanism.get("steps", experiment.training.steps),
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
        "left": found.left and {"epsilon": found.left[0], "delta": found.left[1]},
        "findings": [each.kind._asdict() | {"evidence": each.evidence} for each in findings],
    }


def _lines(figures: dict[str, Any]) -> list[tuple[str, str]]:
    from dplib.report.words import count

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
    left = figures["left"]
    lines.append(("Left", _amount(left) if left else "no limit, since the data is declared public"))
    if figures["refusal"]:
        lines.append(("Refusal", figures["refusal"]))
    said = ("{title}: {evidence}. {remedy}".format(**each) for each in figures["findings"])
    return lines + [("Finding", each) for each in said]


def _amount(amount: dict[str, float]) -> str:
    return "epsilon {epsilon:g} and delta {delta:g}".format(**amount)
