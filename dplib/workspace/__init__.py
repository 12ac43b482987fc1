"""A workspace: the folder with params.yaml, the data, and all that the pipeline makes."""
