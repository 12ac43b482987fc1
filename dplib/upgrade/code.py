"""Replace the code and the graph that a workspace of format 1 was given a copy of."""

import shutil
from hashlib import sha256
from pathlib import Path

from dplib.files import read_json, write_file
from dplib.workspace.layout import POINTERS, add_pointers, version_data_after_plan
from dplib.workspace.paths import DATA, template
from dplib.workspace.sources import WATCHED, write_watched

BACKUP = Path("before-upgrade")

_GRAPH, _PACKAGES = "dvc.yaml", ("flows", "tasks")
_COPIED = Path(__file__).with_name("format-1.json")  # the hash of each file


def edited_files() -> list[str]:
    """List the files that the upgrade would replace, and that the user has edited or added."""
    old = read_json(_COPIED)
    new = {name: _hash(content.encode()) for name, content in POINTERS.items()}
    new[_GRAPH] = _hash((template() / _GRAPH).read_bytes())
    return [
        name
        for name in _present()
        if _hash(Path(name).read_bytes()) not in (old.get(name), new.get(name))
    ]


def replace_code(edited: list[str]) -> list[str]:
    """Back up the `edited` files and replace the code. Returns the paths to add to git."""
    for name in edited:
        write_file(BACKUP / name, Path(name).read_bytes())
    write_watched([])
    write_file(Path(_GRAPH), (template() / _GRAPH).read_bytes())
    versions = [f"{DATA}.dvc"] if Path(f"{DATA}.dvc").is_file() else []
    if versions:
        version_data_after_plan()
    add_pointers()
    for package in _PACKAGES:
        shutil.rmtree(Path(package, "__pycache__"), ignore_errors=True)
    # tasks/__main__.py marks old code. It goes last, so that an interrupted upgrade resumes.
    for name in sorted(_present(), key=lambda name: name == "tasks/__main__.py"):
        if name not in (*POINTERS, _GRAPH):
            Path(name).unlink()
    return [_GRAPH, str(WATCHED), *versions, *_PACKAGES]


def _present() -> list[str]:
    code = (file for package in _PACKAGES for file in sorted(Path(package).rglob("*.py")))
    return [file.as_posix() for file in (Path(_GRAPH), *code) if file.is_file()]


def _hash(content: bytes) -> str:
    return sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:32]  # as git may check it out
