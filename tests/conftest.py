import gc
import os
import sys
from contextlib import chdir
from pathlib import Path

import pytest

from dplib.cli import main
from tests.support.devices import DeviceProcess, hide_gpus
from tests.support.site import sitecustomize


def pytest_configure():
    hide_gpus()


def pytest_collection_modifyitems(items):
    """The slowest files first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.parent.name not in ("pipeline", "workspace", "text"))
    if not os.environ.get("DPLIB_TEST_LONG"):
        for item in items:
            if item.get_closest_marker("slow"):
                item.add_marker(pytest.mark.skip(reason="slow; set DPLIB_TEST_LONG=1 to run it"))


def pytest_collection_finish():
    """The libraries are imported by now, and the collector need never search them again."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def isolated_tools(tmp_path_factory):
    """Keep DVC, Prefect, MLflow and the ledger away from the user's own, and from the network."""
    scratch = tmp_path_factory.mktemp("tools")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("DVC_ROOT", "MLFLOW_TRACKING_URI", "PREFECT_API_URL"):
            patch.delenv(name, raising=False)
        python_path = [os.environ.get("PYTHONPATH"), str(Path(sitecustomize.__file__).parent)]
        settings = {
            "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "DPLIB_HOME": str(scratch / "home"),
            # A ledger in each workspace, so that tests on the same data keep out of each other's.
            "DPLIB_LEDGER": ".dplib/ledger.db",
            # Or every forecaster would be scored beside Chronos, and `init` would propose it.
            "DPLIB_PRETRAINED_FORECASTER": "none",
            "DVC_SITE_CACHE_DIR": str(scratch / "dvc"),
            "PREFECT_HOME": str(scratch / "prefect"),
            "DVC_NO_ANALYTICS": "1",
            "MLFLOW_DISABLE_TELEMETRY": "true",
        }
        for role in ("AUTHOR", "COMMITTER"):
            settings |= {f"GIT_{role}_NAME": "tests", f"GIT_{role}_EMAIL": "tests@example.invalid"}
        for name, value in settings.items():
            patch.setenv(name, value)
        yield


@pytest.fixture
def user_home(tmp_path_factory, monkeypatch):
    """A new user, whose workspaces share one ledger as they do by default."""
    folder = tmp_path_factory.mktemp("user") / "dplib"
    monkeypatch.setenv("DPLIB_HOME", str(folder))
    monkeypatch.delenv("DPLIB_LEDGER")
    return folder


@pytest.fixture(autouse=True)
def usual_umask():
    """A command that is run in this process changes it."""
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("DPLIB_DATA"):
        pytest.skip("set DPLIB_DATA to a folder of the public data sets")
    return Path(os.environ["DPLIB_DATA"])


@pytest.fixture(scope="session")
def on_simulated():
    """`on_simulated(function, *args)` is `function(device, *args)`, on the simulated device."""
    with DeviceProcess("sim") as process:
        yield process.call


@pytest.fixture(scope="session")
def on_gpu():
    """The same on a GPU. Without one, the test is skipped."""
    with DeviceProcess("cuda") as process:
        if not process.has_device():
            pytest.skip("there is no GPU")
        yield process.call


@pytest.fixture(params=["simulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def on_device(request):
    """Each of the two in turn."""
    return request.getfixturevalue(f"on_{request.param}")


@pytest.fixture
def dplib(capsys, monkeypatch):
    """Run the command line in this process. It returns what was printed, or the error."""

    def run(*arguments, cwd=".", fails=False):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["dplib", *map(str, arguments)])
        with chdir(cwd), pytest.raises(SystemExit) as end:
            main()
        printed = capsys.readouterr()
        assert bool(end.value.code) == fails, (end.value.code, printed)
        return f"{printed.out}{printed.err}{end.value.code or ''}"

    return run
