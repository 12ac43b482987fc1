"""`python -m flows.serve`: Prefect, its workers and MLflow's pages, on loopback, until Ctrl-C."""

import os
import shlex
import signal
import subprocess
import time
from argparse import ArgumentParser
from contextlib import ExitStack, suppress

import httpx

from dplib.errors import InputError, plain_errors
from dplib.params.loading import load_params
from dplib.startup import refuse_windows, tune_process
from dplib.workspace.paths import home
from flows.deploy import deploy
from flows.pools import pools
from flows.processes import ends_within, running
from flows.server import LOOPBACK, PORTS, USER, listen, password, password_file
from tasks.tracker import open_tracker, runs_page, tracking_uri, ui_address

_STARTUP = 300  # seconds that a server may take; a first start creates its database


class _Services(ExitStack):
    """Child processes, each with its own log file. They are stopped in reverse order."""

    def __init__(self) -> None:
        super().__init__()
        self.processes: dict[str, subprocess.Popen[str]] = {}
        self.logs = home() / ".dplib" / "logs"

    def start(self, name: str, command: list[str], **env: str) -> None:
        self.logs.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (self.logs / f"{name}.log").open("a") as log:
            # In a session of its own, since Ctrl-C would stop a server before its workers.
            output = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = running(command, env, start_new_session=True, **output)
            self.processes[name] = self.enter_context(process)

    def wait_for(self, url: str) -> None:
        for _ in range(_STARTUP):
            with suppress(httpx.HTTPError):
                if httpx.get(url, trust_env=False).is_success:
                    return
            self.check(seconds=1)
        raise InputError(f"{url} does not answer; see the logs in {self.logs}")

    def check(self, seconds: float) -> None:
        time.sleep(seconds)
        for name, process in self.processes.items():
            if ends_within(process, 0):
                raise InputError(f"{name} has stopped; see {self.logs / name}.log")


def serve(prefect_port: int | None, mlflow_port: int) -> None:
    """Start the servers and workers, and stop them all on Ctrl-C or when one of them ends."""
    load_params()  # this fails outside a workspace
    own_mlflow = not tracking_uri().startswith(("http://", "https://"))
    for option, port in {
        "--prefect-port": prefect_port,
        "--mlflow-port": own_mlflow and mlflow_port,
    }.items():
        if port:
            listen(LOOPBACK, port, option).close()
    password()  # so that an error in its file is printed here, and not in a log
    print("Starting. This takes up to a minute.", flush=True)
    with _Services() as services:
        try:
            links = _start(services, prefect_port, mlflow_port if own_mlflow else None)
            print(
                *links, f"Logs:    {services.logs}", "Ctrl-C stops them all.", sep="\n", flush=True
            )
            while True:
                services.check(seconds=1)
        except KeyboardInterrupt:
            print("Stopping.", flush=True)
        finally:
            for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(each, signal.SIG_IGN)  # a second one would leave the rest running


def _start(services: _Services, prefect_port: int | None, mlflow_port: int | None) -> list[str]:
    prefect = f"http://{LOOPBACK}:{prefect_port}"
    if prefect_port:
        os.environ["PREFECT_API_URL"] = f"{prefect}/api"
        os.environ["PREFECT_API_AUTH_STRING"] = password()
        os.environ["PREFECT_HOME"] = str(home() / ".dplib" / "prefect")  # so all its runs are ours
        services.start("prefect", ["flows.server", "prefect", "--port", str(prefect_port)])
    links, show_password = [], f"cat {shlex.quote(str(password_file()))}"
    if mlflow_port:
        os.environ["DPLIB_MLFLOW_UI"] = f"http://{LOOPBACK}:{mlflow_port}"
        with open_tracker() as tracker:  # before the server, to create the database once
            links.append(f"MLflow:  {ui_address()}{runs_page(tracker.experiment_id)}")
        server = ["flows.server", "mlflow", "--port", str(mlflow_port)]
        services.start("mlflow", server, MLFLOW_BACKEND_STORE_URI=tracking_uri())
    else:
        links.append(f"MLflow:  {ui_address()}")
    if prefect_port:
        services.wait_for(f"{prefect}/api/health")
        deploy()
        _end_abandoned_runs()
        services.callback(_end_abandoned_runs)  # after the workers stop, and before the server
        for pool in sorted(set(pools().values())):
            worker = ["worker", "start", "--pool", pool, "--limit", "1"]
            services.start(f"{pool}-worker", ["prefect", "--no-prompt", *worker])
        run_now = (
            f'PREFECT_API_URL={prefect}/api PREFECT_API_AUTH_STRING="$({show_password})" '
            f"prefect deployment run dplib/{next(iter(pools()))}"
        )
        # Not /runs, which is among the old pages, and those greet a user with errors.
        links += [f"Prefect: {prefect}/", f"Run now: {run_now}"]
    if mlflow_port:
        services.wait_for(f"{ui_address()}/health")
        links.append(f"User:    {USER} (only MLflow asks for one)")
    if mlflow_port or prefect_port:
        links.append(f"To see the password: {show_password}")
    return links


def _end_abandoned_runs() -> None:
    """Mark the runs of stopped workers as crashed, or they would block every later run."""
    from prefect import get_client
    from prefect.client.schemas.filters import FlowRunFilter
    from prefect.states import Crashed

    begun = {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}
    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
        for run in client.read_flow_runs(flow_run_filter=FlowRunFilter(state=begun)):
            client.set_flow_run_state(run.id, Crashed(message="its worker was stopped"), force=True)


def main() -> None:
    refuse_windows()
    tune_process()
    parser = ArgumentParser("python -m flows.serve", description=__doc__.partition(": ")[2])
    parser.add_argument("--prefect-port", type=int, default=PORTS["prefect"], metavar="PORT")
    parser.add_argument("--mlflow-port", type=int, default=PORTS["mlflow"], metavar="PORT")
    parser.add_argument("--mlflow-only", action="store_true", help="no schedule, and no workers")
    arguments = parser.parse_args()
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, signal.default_int_handler)
    with plain_errors():
        serve(None if arguments.mlflow_only else arguments.prefect_port, arguments.mlflow_port)


if __name__ == "__main__":
    main()
