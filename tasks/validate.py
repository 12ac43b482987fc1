"""Check an ingested table, split it, and take a digest of the values on each side."""

from hashlib import sha256

import polars as pl

from dplib.data.kinds import reader_of
from dplib.files import write_json
from dplib.workspace.paths import out
from tasks.plan import planned


def main(name: str) -> None:
    dataset, folder = planned().dataset(name), out("validate", name)
    reader = reader_of(dataset)
    sides = reader.split(dataset, pl.read_parquet(out("ingest", name) / "records.parquet"))
    digests = {side: reader.digest(part) for side, part in sides.items()}
    if dataset.groups:  # apart, since they decide the evaluation and not the training
        groups = (part.select("^group:.*$").write_csv() for part in sides.values())
        digests["groups"] = sha256("".join(groups).encode()).hexdigest()
    write_json(folder / "digests.json", digests)
    for side, part in sides.items():
        part.write_parquet(folder / f"{side}.parquet")
