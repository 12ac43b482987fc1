"""The summary that each flow run leaves in Prefect, as Markdown."""

import re
from collections.abc import Mapping

from dplib.files import read_json
from dplib.params.loading import Params
from dplib.registry import find_workload
from dplib.stages.trained import read_receipt
from dplib.workspace.paths import TRACKED, out
from tasks.tracker import ui_address


def overview(params: Params, unfinished: Mapping[str, str]) -> str:
    """A row for each experiment: its epsilon, its main metrics, its release and its run."""
    pages = read_json(TRACKED) if TRACKED.exists() else {"all": None, "runs": {}}
    rows = [["Experiment", "Epsilon", "Metrics", "Outcome", "MLflow"], ["---"] * 5]
    for name in params.experiments:
        cells = ["", "", unfinished[name]] if name in unfinished else _results(params, name)
        link = f"[run]({ui_address()}{page})" if (page := pages["runs"].get(name)) else ""
        rows.append([*map(_plain, [name, *cells]), link])
    everything = f"[All runs and the report]({ui_address()}{pages['all']})"
    return "\n".join(
        [
            "The metrics are exact figures of private data. Only `release/` may be shared.\n",
            *(f"| {' | '.join(row)} |" for row in rows),
            f"\n{everything if pages['all'] else 'MLflow was down. The next run will fill it.'}",
        ]
    )


def _results(params: Params, name: str) -> list[str]:
    values, receipt = read_json(out("evaluate", name) / "metrics.json"), read_receipt(name)
    metrics = find_workload(params.experiments[name].workload).load_metrics()
    figures = [f"{each.label} {each.format(values[each.key])}" for each in metrics.main]
    epsilon = receipt.statement.epsilon if receipt.statement else values["epsilon"]
    outcome = "released" if receipt.statement else "not for release"
    if failed := receipt.gates.failed:
        outcome = f"withheld: {'; '.join(failed)}"
    return ["no privacy" if epsilon is None else f"{epsilon:g}", ", ".join(figures), outcome]


def _plain(text: str) -> str:
    """Text that Markdown leaves as it is: a refusal may name a user's file or column."""
    return re.sub(r"([\\`*_{}\[\]<>|!&~])", r"\\\1", " ".join(text.split()))
