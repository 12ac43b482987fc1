import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from itertools import chain
from textwrap import dedent

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from dplib.privacy.accounting import GaussianSteps, account
from tests.manual import ROOT


@pytest.mark.parametrize(
    ("modules", "heavy"),
    [
        ("dplib.cli", "torch polars numpy pydantic"),
        (
            "tasks.plan, tasks.fingerprint, tasks.diagnose, dplib.workspace.paths",
            "torch polars mlflow",
        ),
        ("tasks.setup, tasks.predict, dplib.workspace.format", "pydantic"),
        ("tasks.restore", "numpy polars"),
        ("dplib.privacy.accountants", "torch opacus scipy.signal"),
        ("dplib.privacy.accountants.prv, tasks.report", "torch opacus"),
        (
            "dplib.training.checkpoints, dplib.fitting.fit, dplib.fitting.loop",
            "polars pandera transformers opacus",
        ),
    ],
)
def test_light_parts_load_without_the_heavy_libraries(modules, heavy):
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not set(loaded) & set(heavy.split())


def run_tuned(code, cwd=None):
    """Run code in a new process that is set up as a stage is."""
    start = "import sys; from dplib.startup import quick_exit, tune_process; tune_process()\n"
    return subprocess.run(
        [sys.executable, "-c", start + dedent(code)], cwd=cwd, capture_output=True, text=True
    )


def test_what_a_library_seldom_uses_is_loaded_on_first_use_and_then_works():
    done = run_tuned("""
        import gc
        from dplib.privacy.accounting import GaussianSteps, account
        from sklearn.preprocessing import PowerTransformer

        print(account([GaussianSteps(0.01, 5, 10), GaussianSteps(0.02, 6, 10)], 1e-5).epsilon)
        assert not {"pandas", "scipy.stats", "scipy.interpolate"} & {*sys.modules}
        found = PowerTransformer("box-cox").fit([[1], [2], [4], [8], [16]]).lambdas_[0]
        assert abs(found) < 1e-3  # the logarithm evens these out
        assert "scipy.stats" in sys.modules and gc.isenabled()
    """)
    assert done.returncode == 0, done.stderr
    unlike = [GaussianSteps(0.01, 5, 10), GaussianSteps(0.02, 6, 10)]
    assert float(done.stdout) == account(unlike, 1e-5).epsilon


@pytest.mark.parametrize(("end", "status"), [("pass", 0), ("sys.exit(3)", 3), ("1 / 0", 1)])
def test_a_quick_exit_loses_no_output_no_exit_handler_and_no_failure(end, status):
    done = run_tuned(f"""
        import atexit, threading
        with quick_exit():
            atexit.register(print, "handler", end="")
            threading.Timer(0.05, print, ["thread"]).start()
            {end}
    """)
    assert (done.stdout, done.returncode) == ("thread\nhandler", status)


def test_a_file_that_a_users_factory_leaves_open_is_still_written(tmp_path):
    (tmp_path / "mine.py").write_text("log = open('log', 'w'); log.write('built')")
    run_tuned(
        """
        from contextlib import suppress
        from unittest.mock import Mock

        sys.modules["torch"] = Mock()  # the factory is not reached
        from dplib.workloads.common.own.factory import call_factory

        with quick_exit(), suppress(ValueError):
            call_factory("mine:build", None, {})
        """,
        tmp_path,
    )
    assert (tmp_path / "log").read_text() == "built"


def test_every_library_that_the_source_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, each in project["optional-dependencies"].items() if name != "dev"]
    requirements = chain(project["dependencies"], *extras)
    declared = {canonicalize_name(Requirement(each).name) for each in requirements}
    ours = {"dplib", "tasks", "flows"}
    source = "".join(file.read_text() for name in ours for file in (ROOT / name).rglob("*.py"))
    statement = r"^ *(?:from (\w+)[\w.]* import |import (\w+)[\w.]*(?: as \w+)?(?:$|  #))"
    imported = {*map("".join, re.findall(statement, source, re.MULTILINE))}
    providers = packages_distributions()
    assert "dvc_data" in imported
    for module in imported & providers.keys() - ours - sys.stdlib_module_names:
        assert declared & {*map(canonicalize_name, providers[module])}, module


def test_on_windows_a_stage_names_wsl_before_it_writes_anything(tmp_path):
    run = "import runpy, shutil, sys, dplib.workspace.format, tasks.signals; sys.platform = 'win32'"
    run += "; runpy.run_module('tasks', run_name='__main__')"
    command = [sys.executable, "-c", run, "setup"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "inside WSL" in done.stderr) == (1, True)
    assert not [*tmp_path.iterdir()]
