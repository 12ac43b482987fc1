"""`python -m flows.deploy`: create the work pools that prefect.yaml names, then its deployments."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from dplib.errors import InputError, plain_errors
from dplib.startup import tune_process
from flows.access import check_prefect, open_servers
from flows.processes import running

_DEPLOYMENTS = Path("prefect.yaml")


def pools() -> dict[str, str]:
    """The work pool of each deployment, by the deployment's name."""
    deployments: list[dict[str, Any]] = YAML(typ="safe").load(_DEPLOYMENTS)["deployments"]
    return {each["name"]: each["work_pool"]["name"] for each in deployments}


def deploy() -> None:
    """Deploy to the server in PREFECT_API_URL. Existing pools are left unchanged."""
    from prefect import get_client
    from prefect.client.schemas.actions import WorkPoolCreate
    from prefect.exceptions import ObjectAlreadyExists
    from prefect.workers.process import ProcessWorker

    check_prefect()
    for warning in open_servers():
        print(f"warning: {warning}", file=sys.stderr)
    template = ProcessWorker.get_default_base_job_template()
    with get_client(sync_client=True) as client:
        for pool in set(pools().values()):
            with suppress(ObjectAlreadyExists):
                client.create_work_pool(
                    WorkPoolCreate(name=pool, type="process", base_job_template=template)
                )
    command = ["prefect", "--no-prompt", "deploy", "--all"]
    with running(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        printed, _ = process.communicate()
    if process.returncode:
        raise InputError(f"`prefect deploy --all` failed:\n{printed}")


if __name__ == "__main__":
    tune_process()
    with plain_errors():
        deploy()
    print(f"Deployed: {', '.join(pools())}", file=sys.stderr)
