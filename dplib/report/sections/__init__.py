"""The sections of the report that every workload has. Each gives a list of blocks."""
