"""The entry point that prefect.yaml, and deployments already on a server, name by this path."""

from flows.remote.worker import one_stage

__all__ = ["one_stage"]
