"""Read a data set's files into one table."""

from dplib.stages.ingest import ingest

main = ingest
