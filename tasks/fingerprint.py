"""Give each experiment the digests of its data, under its own name.

dvc.yaml cannot look up an experiment's data set, since an arm may inherit it through `extends`.
This is also the one stage before training that sees every data set, so it checks the public files.
"""

from dplib.files import read_json, write_json
from dplib.workspace.dependencies import training_digest
from dplib.workspace.paths import out
from tasks.plan import planned


def main() -> None:
    params = planned()
    for name, dataset in params.datasets.items():
        if dataset.public_path:
            from dplib.workspace.public import check_public  # slow to load, and seldom needed

            check_public(params, name)
    for name, experiment in params.experiments.items():
        digests = read_json(out("validate", experiment.dataset) / "digests.json")
        digests["train"] = training_digest(params, name, digests)
        for side, digest in digests.items():
            write_json(out("fingerprint", name) / f"{side}.json", digest)
