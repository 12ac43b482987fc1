"""Check an ingested table, split it, and take a digest of the values on each side."""

import polars as pl

from dplib.data.schema import validate_series
from dplib.data.splits import digest, part_public, split_series
from dplib.data.text import digest_text, split_text, validate_text
from dplib.errors import InputError
from dplib.files import write_json
from dplib.params.datasets import TextDataset
from dplib.workspace.paths import out
from tasks.plan import planned


def main(name: str) -> None:
    dataset, folder = planned().dataset(name), out("validate", name)
    table = pl.read_parquet(out("ingest", name) / "records.parquet")
    if isinstance(dataset, TextDataset):
        validate_text(table, dataset.format)
        sides = split_text(table, dataset)
        digests = {side: digest_text(part) for side, part in sides.items()}
    else:
        own, public = part_public(table)
        validate_series(own, dataset.format)
        sides = dict(zip(("train", "test"), split_series(own, dataset), strict=True))
        if dataset.public_path:
            try:
                validate_series(public, dataset.format)
            except InputError as error:
                raise InputError(f"In `public_path`: {error}") from None
            sides["public"] = public
        digests = {side: digest(part) for side, part in sides.items()}
    write_json(folder / "digests.json", digests)
    for side, part in sides.items():
        part.write_parquet(folder / f"{side}.parquet")
