"""Lay out a new workspace, ready for `dvc repro`."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from ruamel.yaml import YAML

from dplib.errors import InputError
from dplib.params.fields import suggest
from dplib.params.loading import load_params
from dplib.text import libraries
from dplib.workspace.paths import DATA, PARAMS

Filler = Callable[[Path], str | None]  # fills a workspace's folder, and may return a note

_COPIED = [
    "dvc.yaml",
    "prefect.yaml",
    "prefect.toml",
    ".dvc/config",
    ".dvc/.gitignore",
    ".dvcignore",
    ".gitignore",
]
_PACKAGES = ["flows", "tasks"]


def template() -> Path:
    """The files of a workspace: the wheel's copy, or the checkout that dplib runs from."""
    package = Path(__file__).resolve().parents[1]
    return package / "template" if (package / "template").is_dir() else package.parent


def recipes() -> list[str]:
    """The names of the recipes."""
    return sorted(path.stem for path in (template() / "recipes").glob("*.yaml"))


def create_workspace(
    folder: Path, recipe: str | None, data_from: Path | None, own: Filler | None = None
) -> list[str]:
    """Fill a new or empty folder, or leave it as it was. Returns notes for the user.

    `own` writes data/ and params.yaml, in place of a recipe or the samples.
    """
    if own and recipe:
        raise InputError("give either --data, for your own file, or --recipe, and not both")
    if recipe is not None and recipe not in recipes():
        raise InputError(f"there is no recipe {recipe!r}; {suggest(recipe, recipes())}")
    if data_from and not recipe:
        raise InputError("--data-from names a recipe's files; add --recipe NAME")
    existed = folder.exists()
    if existed and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder; name a new one")
    if not shutil.which("git"):
        raise InputError("a workspace is a git repository; install git")
    try:
        filled = own(folder) if own else _add_data(folder, recipe, data_from)
        _add_code(folder)
        return [note for note in (filled, _track(folder)) if note]
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        if existed:
            folder.mkdir(exist_ok=True)
        raise


def _add_code(folder: Path) -> None:
    source = template()
    code = [path.relative_to(source) for name in _PACKAGES for path in (source / name).glob("*.py")]
    for name in [*map(Path, _COPIED), *code]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, folder / name)


def _add_data(folder: Path, recipe: str | None, data_from: Path | None) -> str | None:
    from dplib.data.samples import write_samples
    from dplib.data.sources import fetch

    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(template() / (f"recipes/{recipe}.yaml" if recipe else PARAMS), folder / PARAMS)
    if recipe:
        return fetch(recipe, folder / DATA, data_from)
    write_samples(folder / DATA)
    return _leave_out_text(folder / PARAMS) if libraries.missing_libraries() else None


def _leave_out_text(path: Path) -> str:
    """So that the samples run on any install."""
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 200
    params = yaml.load(path)
    checked = load_params(path)  # in which an arm has the data set that it inherits
    texts = [name for name, dataset in checked.datasets.items() if dataset.kind == "text"]
    for name in texts:
        del params["datasets"][name]
    for name, experiment in checked.experiments.items():
        if experiment.dataset in texts:
            del params["experiments"][name]
    yaml.dump(params, path)
    return f"The text samples are left out. For language models, {libraries.REMEDY}"


def _track(folder: Path) -> str | None:
    def run(*command: str) -> subprocess.CompletedProcess[str]:
        quiet = os.environ | {"DVC_NO_ANALYTICS": "1"}
        return subprocess.run(command, cwd=folder, env=quiet, capture_output=True, text=True)

    steps = [["git", "init"], [sys.executable, "-m", "dvc", "add", str(DATA)], ["git", "add", "."]]
    for step in steps:
        if (result := run(*step)).returncode:
            raise InputError(f"`{' '.join(step)}` failed in {folder}: {result.stderr.strip()}")
    if run("git", "commit", "--message", "Lay out a dplib workspace").returncode:
        return "git could not commit (is user.name set?). `dvc exp run` needs a first commit."
    return None
