"""Lay out a new workspace, ready for `dvc repro`."""

import shutil
import subprocess
from collections.abc import Callable
from contextlib import chdir, suppress
from pathlib import Path
from uuid import uuid4

from ruamel.yaml import YAML

from dplib import hub
from dplib.data.public.sources import fetch
from dplib.data.simulated.samples import write_samples
from dplib.errors import InputError
from dplib.files import write_file
from dplib.params.fields import suggest
from dplib.params.loading import load_params
from dplib.workspace.dvc import dvc_hash, run_dvc, run_git
from dplib.workspace.ledgers import bind, charged_ledger_in, named_ledger
from dplib.workspace.paths import DATA, PARAMS, template
from dplib.workspace.sources import CALENDAR, WATCHED, follows_calendar, write_watched
from dplib.workspace.stamp import Stamp

Filler = Callable[[Path], str | None]  # fills a workspace's folder, and may return a note

COPIED = [
    "dvc.yaml",
    "prefect.yaml",
    "prefect.toml",
    ".dvc/config",
    ".dvc/.gitignore",
    ".dvcignore",
    ".gitignore",
]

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


def recipes() -> list[str]:
    """List the names of the recipes."""
    return sorted(path.stem for path in (template() / "recipes").glob("*.yaml"))


def create_workspace(
    folder: Path, recipe: str | None, data_from: Path | None, own: Filler | None = None
) -> list[str]:
    """Lay out a workspace in a new or empty folder, and return notes for the user.

    `own` writes data/ and params.yaml, in place of a recipe or the samples. On failure everything
    is removed again, except a ledger that holds a charge.
    """
    if own and recipe:
        raise InputError("give either --data, for your own file, or --recipe, and not both")
    if recipe is not None and recipe not in recipes():
        raise InputError(f"there is no recipe {recipe!r}; {suggest(recipe, recipes())}")
    if data_from and not recipe:
        raise InputError("--data-from names a recipe's files; add --recipe NAME")
    existed = folder.exists()
    if existed and (folder.is_file() or _all_but_ledger(folder)):
        raise InputError(f"{folder} is not an empty folder; name a new one")
    if not shutil.which("git"):
        raise InputError("a workspace is a git repository; install git")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)  # DVC and git will make files in it that anyone could read
        stamp = Stamp(workspace=uuid4().hex, samples=not (own or recipe))
        stamp.write(folder)
        filled = own(folder) if own else _add_data(folder, recipe, data_from)
        with chdir(folder):
            for name in COPIED:
                write_file(Path(name), (template() / name).read_bytes())
            add_pointers()
            params = load_params()
            write_watched([CALENDAR] * follows_calendar(params))
            if any(dataset.budget for dataset in params.datasets.values()):
                bind(named_ledger(), stamp)
            return [note for note in (filled, _track()) if note]
    except BaseException:
        with suppress(OSError):
            for path in _all_but_ledger(folder):
                if path.is_dir():
                    shutil.rmtree(path, ignore_errors=True)
                else:
                    path.unlink()
            if not existed:
                folder.rmdir()  # unless it keeps a ledger
        raise


def add_pointers() -> None:
    """Write `tasks` and `flows`, as pointers to the installed code."""
    for name, content in POINTERS.items():
        write_file(Path(name), content.encode())


def version_data_after_plan() -> None:
    """Have data.dvc wait for `plan`, which checks data/ for links before DVC can replace them."""
    yaml, path = YAML(), Path(f"{DATA}.dvc")
    content = yaml.load(path)
    # With only one dependency, DVC would take data/ for an import of it.
    content["deps"] = [
        {"path": name, "hash": "md5", "md5": dvc_hash(held), "size": len(held)}
        for name, held in ((each, Path(each).read_bytes()) for each in (WATCHED.name, ".dvcignore"))
    ]
    yaml.dump(content, path)


def _all_but_ledger(folder: Path) -> list[Path]:
    """List a folder's contents, except a ledger with a charge, which the next `init` reuses."""
    top, ledger = folder.resolve(), charged_ledger_in(folder)
    kept = [ledger, *ledger.parents] if ledger else [top]
    within = (each for each in kept if each.is_dir() and each.is_relative_to(top))
    return [path for each in within for path in each.iterdir() if path not in kept]


def _add_data(folder: Path, recipe: str | None, data_from: Path | None) -> str | None:
    shutil.copyfile(template() / (f"recipes/{recipe}.yaml" if recipe else PARAMS), folder / PARAMS)
    if recipe:
        return fetch(recipe, folder / DATA, data_from)
    write_samples(folder / DATA)
    return _leave_out_text(folder / PARAMS) if hub.missing_libraries() else None


def _leave_out_text(path: Path) -> str:
    """Remove the text samples from params.yaml, so that the rest run without the text extra."""
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 200
    params = yaml.load(path)
    checked = load_params(path)  # this resolves the data set that an arm inherits
    texts = [name for name, dataset in checked.datasets.items() if dataset.needs_text_extra]
    for name in texts:
        del params["datasets"][name]
    for name, experiment in checked.experiments.items():
        if experiment.dataset in texts:
            del params["experiments"][name]
    yaml.dump(params, path)
    return f"The text samples are left out. For language models, {hub.REMEDY}"


def _track() -> str | None:
    def check(done: subprocess.CompletedProcess[str]) -> None:
        if done.returncode:
            raise InputError(f"`{' '.join(done.args)}` failed: {done.stderr.strip()}")

    check(run_git("init"))
    check(run_dvc("add", str(DATA)))
    version_data_after_plan()
    check(run_git("add", "."))
    if run_git("commit", "--message", "Lay out a dplib workspace").returncode:
        return "git could not commit (is user.name set?). `dvc exp run` needs a first commit."
    return None
