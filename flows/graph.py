"""What DVC knows of the stages: which wait for which, where each runs, and which are stale."""

from collections.abc import Collection
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from dvc.repo import Repo

from dplib.params.loading import Params
from dplib.stages.dependencies import are_twins
from dplib.workspace.paths import RELEASES

REPORT_STAGE, RESTORE_STAGE = "report", "restore"
_OF_NO_EXPERIMENT = ("watch", "ingest", "validate")


class Stage(NamedTuple):
    """The stages that one waits for, and whether it is work for a GPU."""

    needs: list[str]
    needs_gpu: bool


def experiment_of(stage: str) -> str | None:
    """The experiment that a stage like train@main belongs to."""
    kind, _, name = stage.partition("@")
    return name if name and kind not in _OF_NO_EXPERIMENT else None


def is_watch(stage: str) -> bool:
    """Whether it is one that DVC always counts as changed."""
    return stage.startswith("watch@")


def stage_graph(params: Params, chosen: Collection[str]) -> dict[str, Stage]:
    """The stages that the chosen experiments need, data.dvc included, up to the report."""
    with Repo() as repo:
        edges = repo.index.graph  # they point at dependencies
        found = {s.addressing: ([n.addressing for n in edges[s]], s.meta or {}) for s in edges}
    graph = {}
    for stage, (needs, meta) in found.items():
        experiment = params.experiments.get(name := experiment_of(stage) or "")
        if stage in (REPORT_STAGE, RESTORE_STAGE) or (experiment and name not in chosen):
            continue
        if experiment and stage.startswith("train@"):  # DVC does not see release/
            starts = {Path(each) for each in experiment.starts}
            needs += [f"release@{n}" for n in chosen if n != name and RELEASES / n in starts]
            # One with the same settings gets the same paid model, so it waits for the first.
            earlier = takewhile(name.__ne__, (n for n in params.experiments if n in chosen))
            needs += [f"train@{n}" for n in earlier if are_twins(params, n, name)]
        on_cpu = experiment and experiment.runtime.device == "cpu"
        graph[stage] = Stage(needs, bool(experiment) and meta.get("pool") == "gpu" and not on_cpu)
    return graph


def stale_stages() -> set[str]:
    """Those whose dependencies or outputs are not the ones in dvc.lock."""
    with Repo(_wait_for_lock=True) as repo:
        return set(repo.status())
