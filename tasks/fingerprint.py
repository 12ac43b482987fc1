"""Give each experiment the digests of its data, under its own name.

dvc.yaml cannot look up an experiment's data set, since an arm may inherit it through `extends`.
"""

from dplib.files import read_json, write_json
from dplib.workspace.paths import out
from tasks.plan import planned


def main() -> None:
    for name, experiment in planned().experiments.items():
        digests = read_json(out("validate", experiment.dataset) / "digests.json")
        for side, digest in digests.items():
            write_json(out("fingerprint", name) / f"{side}.json", digest)
