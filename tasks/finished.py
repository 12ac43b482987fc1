"""The results that there are, when a flow has left some experiments unfinished."""

from typing import NamedTuple

from dplib.files import read_json
from dplib.report.results import DatasetResult, ExperimentResult
from dplib.workspace.paths import UNFINISHED, out
from tasks.plan import planned
from tasks.results import dataset_results, experiment_results


class Finished(NamedTuple):
    """`unfinished` says of each experiment that is missing from `experiments` why it is."""

    datasets: dict[str, DatasetResult]
    experiments: list[ExperimentResult]
    unfinished: dict[str, str]


def finished() -> Finished:
    """What the last report was made from. An unfinished experiment's files may be of any age."""
    params, unfinished = planned(), read_json(UNFINISHED) if UNFINISHED.exists() else {}
    experiments = {
        name: each for name, each in params.experiments.items() if name not in unfinished
    }
    # Which data sets share a budget is known only once all of them have been read.
    all_read = all((out("ingest", name) / "records.parquet").exists() for name in params.datasets)
    return Finished(
        dataset_results(params) if all_read or not unfinished else {},
        experiment_results(params.model_copy(update={"experiments": experiments})),
        unfinished,
    )
