"""Check an ingested table, and split it."""

from dplib.imports import hiding
from dplib.stages.ingest import validate


def main(name: str) -> None:
    with hiding("pandas"):  # which pandera loads if it can, and a polars table has no use for
        validate(name)
