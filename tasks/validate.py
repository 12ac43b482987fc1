"""Check an ingested table, and split it."""

from dplib.stages.ingest import validate

main = validate
