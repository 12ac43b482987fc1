"""Start the real servers and workers on loopback, and ask them what happened."""

import inspect
import os
import re
import socket
import subprocess
import sys
import time
from base64 import b64encode
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import httpx
import psutil
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.site import sitecustomize

# Run at the start of every Python that has its folder in PYTHONPATH, in place of `sitecustomize`.
_NO_NETWORK = """
import socket, sys

def cut(owner, name, host_of):
    real = getattr(owner, name)

    def guarded(*arguments, **options):
        host = host_of(*arguments, **options)
        if host not in ("127.0.0.1", "::1", "localhost", b"127.0.0.1", b"localhost"):
            with open(__file__ + ".log", "a") as log:
                print(name, repr(host), *sys.orig_argv, file=log)
            raise OSError("the network is cut")
        return real(*arguments, **options)

    setattr(owner, name, guarded)

for name in ("connect", "connect_ex", "bind", "sendto"):
    cut(socket.socket, name, lambda *all: all[-1][0] if type(all[-1]) is tuple else "localhost")
for name in ("getaddrinfo", "gethostbyname"):
    cut(socket, name, lambda host, *rest, **options: host)
"""


def cut_network(folder):
    """The PYTHONPATH under which all but loopback is refused, and the log of what was tried."""
    (folder / "sitecustomize.py").write_text(inspect.getsource(sitecustomize) + _NO_NETWORK)
    (log := folder / "sitecustomize.py.log").touch()
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])), log


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


def until(condition, *processes, seconds=900, pause=2):
    """The first true value of `condition`, while all the processes live."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        for process in processes:
            assert process.poll() is None, process.log.read_text()
        assert time.monotonic() < deadline, [each.log.read_text() for each in processes]
        time.sleep(pause)
    return found


def family(process):
    with suppress(psutil.NoSuchProcess):
        if process.poll() is None:
            root = psutil.Process(process.pid)
            return [root, *root.children(recursive=True)]
    return []


def kill(process):
    """As a loss of power would: all at once, and with no last words."""
    members = family(process)
    for signal in (psutil.Process.suspend, psutil.Process.kill):
        for each in members:
            with suppress(psutil.NoSuchProcess):
                signal(each)
    process.wait()


@contextmanager
def started(arguments, folder, log, **env):
    with log.open("w") as file:
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(
            command, cwd=folder, env=os.environ | env, stdout=file, stderr=file, umask=0o022
        )
    process.log = log
    try:
        yield process
    finally:
        kill(process)


def listening_port(process):
    """That of the first server among its family, if there is one yet."""
    for member in family(process):
        with suppress(psutil.NoSuchProcess):
            for each in member.net_connections():
                if each.status == psutil.CONN_LISTEN:
                    return each.laddr.port
    return None


def basic(credentials):
    return {"Authorization": f"Basic {b64encode(credentials.encode()).decode()}"}


def ask(url, headers, method="GET"):
    return httpx.request(method, url, headers=headers, timeout=300, trust_env=False).status_code


@contextmanager
def websocket(url, headers):
    """Opened on loopback, whatever Host it names."""
    url, headers = httpx.URL(url), dict(headers)
    named = f"ws://{headers.pop('Host', url.netloc.decode())}{url.path}"
    with (
        socket.create_connection(("127.0.0.1", url.port)) as link,
        connect(named, sock=link, additional_headers=headers, subprotocols=["prefect"]) as opened,
    ):
        yield opened


def handshake(url, headers):
    try:
        with websocket(url, headers):
            return 101
    except InvalidStatus as refusal:
        return refusal.response.status_code


@contextmanager
def without_password(url, credentials):
    """The address of a proxy that signs every request in: a server that asks for no password."""

    class Proxy(BaseHTTPRequestHandler):
        def forward(self):
            answer = httpx.request(
                self.command,
                httpx.URL(url).join(self.path),
                content=self.rfile.read(int(self.headers.get("Content-Length", 0))),
                headers=basic(credentials) | {"Content-Type": "application/json"},
                timeout=120,
                trust_env=False,
            )
            self.send_response(answer.status_code)
            self.end_headers()
            self.wfile.write(answer.content)

        do_GET = do_POST = do_PATCH = do_DELETE = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()


class Served:
    """`python -m flows.serve`, known only by what it prints."""

    def __init__(self, process):
        self.process = process
        until(lambda: "Ctrl-C" in process.log.read_text(), process)
        printed = process.log.read_text()
        self.api = re.search(r"PREFECT_API_URL=(\S+)", printed)[1]
        self.mlflow = re.search(r"MLflow: +(\S+)", printed)[1]
        self.tracker = self.mlflow.partition("/#")[0]
        self.prefect = re.search(r"Prefect: +(\S+)", printed)[1]
        self.run_now = re.search(r"Run now: (.+)", printed)[1]
        self.user = re.search(r"User: +(\S+)", printed)[1]
        show = re.search(r"To see the password: (.+)", printed)[1]
        self.password = subprocess.check_output(show, shell=True, text=True).strip()
        self.env = {"PREFECT_API_URL": self.api, "PREFECT_API_AUTH_STRING": self.password}

    def post(self, path, body=None):
        for _ in range(30):
            response = httpx.post(
                f"{self.api}/{path}",
                json=body or {},
                headers=basic(self.password),
                timeout=120,
                trust_env=False,
            )
            if response.status_code != 503:  # Prefect's word for a busy database: ask again
                break
            time.sleep(1)
        return response.raise_for_status().json() if response.content else None

    def runs(self, deployment, *types):
        """Its flow runs in a state of these types, oldest first."""
        wanted = {
            "deployments": {"name": {"any_": [deployment]}},
            "sort": "EXPECTED_START_TIME_ASC",
        }
        return [run for run in self.post("flow_runs/filter", wanted) if run["state_type"] in types]

    def latest_run(self):
        """Of the flow `dplib`."""
        wanted = {"flows": {"name": {"any_": ["dplib"]}}, "sort": "START_TIME_DESC"}
        return next(run for run in self.post("flow_runs/filter", wanted) if run["start_time"])

    def tasks(self, run):
        """By name, without those that stand for a run in another pool."""
        found = self.post("task_runs/filter", {"flow_runs": {"id": {"any_": [run["id"]]}}})
        return {each["name"]: each for each in found if each["task_key"].startswith("run_stage")}

    def summary(self, run):
        [artifact] = self.post("artifacts/filter", {"flow_runs": {"id": {"any_": [run["id"]]}}})
        return artifact["data"]

    def another_gpu_pool(self, name):
        """A pool with no worker yet, and the deployment `gpu` again in it, under the same name."""
        named = {"name": {"any_": ["gpu"]}}
        [pool] = self.post("work_pools/filter", {"work_pools": named})
        self.post(
            "work_pools/",
            {key: pool[key] for key in ("type", "base_job_template")} | {"name": name},
        )
        [old] = self.post("deployments/filter", {"deployments": named})
        kept = ("flow_id", "entrypoint", "pull_steps", "job_variables", "parameter_openapi_schema")
        self.post(
            "deployments/", {key: old[key] for key in kept} | {"name": name, "work_pool_name": name}
        )
