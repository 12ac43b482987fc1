"""The paths of a workspace, which is the current folder, and of the installed code."""

import os
import runpy
import stat
import sys
from pathlib import Path

from platformdirs import user_data_path

from dplib.errors import InputError

PARAMS = Path("params.yaml")
DATA = Path("data")
RELEASES = Path("release")
REPORT = Path("out/report/index.html")
UNFINISHED = REPORT.with_name("unfinished.json")  # the experiments with no results, and why
TRACKED = REPORT.with_name("tracked.json")  # each run's page in MLflow, once all are recorded
HISTORIES = Path(".dplib/history")  # not under out/, all of which can be made again

_PRIVATE = ("data", "out", ".dvc/cache", ".dplib", "mlruns", "mlflow.db")


def out(stage: str, name: str = "") -> Path:
    """The folder that a stage writes, for one data set or experiment."""
    return Path("out") / stage / name


def home() -> Path:
    """The workspace's real folder, even when a stage runs in a copy from `dvc exp run --temp`."""
    return Path(os.environ.get("DVC_ROOT", ".")).resolve()


def cache_path() -> Path:
    """Where stages keep what is slow to compute. It is private, and may be deleted."""
    return home() / "out" / "cache"


def user_home() -> Path:
    """The folder of the user's ledger and paid models, which all their workspaces share."""
    if not (chosen := os.environ.get("DPLIB_HOME", "").strip()):
        return user_data_path("dplib", appauthor=False)
    if not (folder := Path(chosen).expanduser()).is_absolute():
        raise InputError(
            "DPLIB_HOME should be an absolute path, so that it is the same from every folder"
        )
    return folder


def state_path(path: str | Path) -> Path:
    """Resolve a path from the main git worktree, so that all worktrees share the file."""
    return _in_main_worktree(home()) / Path(path).expanduser()


def template() -> Path:
    """The folder with the files that `init` copies: in the wheel, or else the checkout itself."""
    package = Path(__file__).resolve().parents[1]
    return package / "template" if (package / "template").is_dir() else package.parent


def close_private_files() -> None:
    """Make private folders unreadable to others. A group that may write keeps its access."""
    for path in map(Path, _PRIVATE):
        if path.exists() and not path.is_symlink() and path.stat().st_uid == os.getuid():
            mode = stat.S_IMODE(path.stat().st_mode)
            if opened := mode & (0o007 if mode & stat.S_IWGRP else 0o077):
                path.chmod(mode - opened)


def use_installed(name: str) -> None:
    """Redirect a workspace's `tasks` or `flows` package to the installed dplib's code."""
    folder = template() / name
    sys.modules[name].__path__ = [str(folder)]
    runpy.run_path(str(folder / "__init__.py"))


def _in_main_worktree(folder: Path) -> Path:
    top = next((each for each in (folder, *folder.parents) if (each / ".git").exists()), folder)
    # In a linked worktree .git is a file, which points into the main one's .git folder.
    if (top / ".git").is_file():
        own = top / (top / ".git").read_text().removeprefix("gitdir:").strip()
        if (own / "commondir").is_file():
            common = (own / (own / "commondir").read_text().strip()).resolve()
            return (common.parent if common.name == ".git" else common) / folder.relative_to(top)
    return folder
