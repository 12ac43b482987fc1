"""Refuse a workspace of another format. Every stage does, so this loads no slow library."""

import json
from pathlib import Path
from typing import Any

from dplib.errors import InputError
from dplib.startup import OLD_WORKSPACE

FORMAT_VERSION = 3  # 1 had no stamp, and a copy of the code; 2 had another graph
STAMP = Path("dplib.json")
DAMAGED = f"{STAMP} is damaged; bring it back with `git checkout HEAD {STAMP}`"


def check_format(folder: Path = Path(), oldest: int = FORMAT_VERSION) -> dict[str, Any]:
    """Return the contents of dplib.json. A folder without `tasks` needs no such file."""
    path = folder / STAMP
    if not path.exists():
        if has_copied_code(folder):
            raise InputError(OLD_WORKSPACE)
        if (folder / "tasks/__init__.py").exists():
            raise InputError(f"{STAMP} is missing; bring it back with `git checkout HEAD {STAMP}`")
        return {}
    try:
        content = json.loads(path.read_bytes())
        if oldest <= content["format_version"] <= FORMAT_VERSION:
            return content
        is_newer = content["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError):
        raise InputError(DAMAGED) from None
    raise InputError(
        "this workspace was made by a newer dplib; in an up-to-date clone of dplib, run "
        "`pip install --upgrade .`"
        if is_newer
        else OLD_WORKSPACE
    )


def has_copied_code(folder: Path = Path()) -> bool:
    """Whether a folder has the stages' code: a workspace of format 1, or a clone of dplib."""
    return (folder / "tasks/__main__.py").exists()
