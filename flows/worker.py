"""The entry point that prefect.yaml, and deployments already on a server, name by this path."""

from flows.pools import create_pools_if_deploying
from flows.remote.worker import one_stage

__all__ = ["one_stage"]

create_pools_if_deploying()
