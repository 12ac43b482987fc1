"""A workspace's `tasks` and `flows` point at the installed code, so that every fix reaches it."""

import runpy
import sys

from dplib.workspace.paths import template

_PACKAGE = '''"""The code is that of the installed dplib."""

import dplib

dplib.use_installed(__name__)
'''
# Prefect's deployments name a file, and those on a server outlive an upgrade.
_ENTRY_POINT = '''"""Where Prefect looks for this flow."""

from flows.{} import {}  # noqa: F401
'''
POINTERS = {
    "tasks/__init__.py": _PACKAGE,
    "flows/__init__.py": _PACKAGE,
    "flows/pipeline.py": _ENTRY_POINT.format("pipeline", "pipeline"),
    "flows/worker.py": _ENTRY_POINT.format("worker", "one_stage"),
}


def use_installed(name: str) -> None:
    """Make the package `name`, which is being imported, stand for dplib's own of that name."""
    folder = template() / name
    sys.modules[name].__path__ = [str(folder)]
    runpy.run_path(str(folder / "__init__.py"))
