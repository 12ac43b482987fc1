"""Give each experiment the digests of its data, under its own name.

dvc.yaml cannot look up an experiment's data set, since an arm may inherit it through `extends`.
This is also the one stage before training that sees every data set, so it checks the public files.
"""

from dplib.files import read_json, write_json
from dplib.params.loading import Params
from dplib.stages.dependencies import training_digest, with_replaced
from dplib.stages.plan import planned
from dplib.stages.unreadable import NOTE, held_back, unreadable_datasets
from dplib.workspace.paths import out
from dplib.workspace.stamp import read_stamp


def fingerprint() -> None:
    """An experiment that has to wait for its data gets a note that says so."""
    params, retrain = planned(), read_stamp().retrain
    unreadable = unreadable_datasets(params)
    held = _held_back(params, unreadable)
    can_compare = not any(params.datasets[name].budget for name in unreadable)
    for name, dataset in params.datasets.items():
        if dataset.public_path and can_compare and name not in unreadable:
            from dplib.stages.public import check_public  # slow to load, and seldom needed

            check_public(params, name)
    for name, experiment in params.experiments.items():
        folder = out("fingerprint", name)
        if name in held:
            write_json(folder / NOTE, held[name])
            write_json(folder / "train.json", None)
            continue
        digests = read_json(out("validate", experiment.dataset) / "digests.json")
        digests["train"] = with_replaced(training_digest(params, name, digests), retrain.get(name))
        for split, digest in digests.items():
            write_json(folder / f"{split}.json", digest)


def _held_back(params: Params, unreadable: dict[str, str]) -> dict[str, str]:
    if not unreadable:
        return {}
    from dplib.workspace.accounts import ingested_marks  # which loads polars

    return held_back(params, unreadable, ingested_marks)
