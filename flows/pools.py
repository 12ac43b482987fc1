"""The work pools that prefect.yaml names, which Prefect wants to find before it deploys."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
from ruamel.yaml import YAML

_DEPLOYMENTS = Path("prefect.yaml")


def pools() -> dict[str, str]:
    """The work pool of each deployment, by the deployment's name."""
    deployments: list[dict[str, Any]] = YAML(typ="safe").load(_DEPLOYMENTS)["deployments"]
    return {each["name"]: each["work_pool"]["name"] for each in deployments}


def create_pools() -> None:
    """Create each pool that is missing, as a pool of processes. The others are left unchanged."""
    from prefect import get_client
    from prefect.client.schemas.actions import WorkPoolCreate
    from prefect.exceptions import ObjectAlreadyExists
    from prefect.workers.process import ProcessWorker

    template = ProcessWorker.get_default_base_job_template()
    with get_client(sync_client=True) as client:
        for pool in set(pools().values()):
            if "{{" not in pool:  # only Prefect can fill in a placeholder
                with suppress(ObjectAlreadyExists):
                    client.create_work_pool(
                        WorkPoolCreate(name=pool, type="process", base_job_template=template)
                    )


def create_pools_if_deploying() -> None:
    """Let `prefect deploy` succeed on a server that has no pools yet.

    That command looks for a deployment's pool before it runs any step of prefect.yaml, but after it
    has imported the entry point. So each entry point calls this as it is imported.
    """
    program, *arguments = sys.argv
    is_prefect = Path(program).stem == "prefect" or Path(program).parent.name == "prefect"
    if is_prefect and "deploy" in arguments and _DEPLOYMENTS.is_file():
        # Prefect is about to meet the same fault, of the server or the file, and reports it.
        with suppress(httpx.HTTPError, KeyError, TypeError):
            create_pools()
