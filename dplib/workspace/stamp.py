"""dplib.json: a workspace's format and identity. It is in git, so a clone or a copy has it too."""

import json
from datetime import date
from hashlib import sha256
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from dplib.errors import InputError
from dplib.files import write_json
from dplib.startup import OLD_WORKSPACE
from dplib.workspace.paths import state_path

FORMAT_VERSION = 3  # 1 had no stamp, and a copy of the code; 2 had another graph
STAMP = Path("dplib.json")

_Id = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]


class Stamp(BaseModel):
    """The contents of dplib.json."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format_version: int = FORMAT_VERSION
    workspace: _Id | None = None  # a name or a path means one data set only within one workspace
    ledger: _Id | None = None  # the id of the ledger that it must train under
    samples: bool = False  # whether it was laid out on the simulated samples
    retrain: dict[str, list[_Id]] = {}  # for each experiment, the paid models to be replaced
    # The random id of the last `dplib erase`, which the ledger must know.
    erasure: _Id | None = Field(default=None, exclude_if=lambda given: not given)
    # The hashes of samples that `dplib erase` has rewritten, and that still protect nobody.
    edited_samples: tuple[str, ...] = Field(default=(), exclude_if=lambda given: not given)
    # The day of `dplib upgrade`, from which the periods of the models that it found are counted.
    upgraded: date | None = Field(default=None, exclude_if=lambda day: day is None)

    @property
    def scope(self) -> str:
        """The workspace's id, or a hash of its folder if it has none, as in a clone of dplib."""
        return self.workspace or sha256(bytes(state_path(""))).hexdigest()[:32]

    def write(self, folder: Path = Path()) -> None:
        """Write dplib.json into a workspace."""
        write_json(folder / STAMP, self.model_dump(mode="json"))


def read_stamp(folder: Path = Path(), oldest: int = FORMAT_VERSION) -> Stamp:
    """Read dplib.json, and refuse another format. A folder without `tasks` needs no stamp."""
    path = folder / STAMP
    if not path.exists():
        if has_copied_code(folder):
            raise InputError(OLD_WORKSPACE)
        if (folder / "tasks/__init__.py").exists():
            raise InputError(f"{STAMP} is missing; bring it back with `git checkout HEAD {STAMP}`")
        return Stamp()
    try:
        content = json.loads(path.read_bytes())
        if oldest <= content["format_version"] <= FORMAT_VERSION:
            return Stamp.model_validate(content)
        is_newer = content["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{STAMP} is damaged; bring it back with `git checkout HEAD {STAMP}`"
        ) from None
    raise InputError(
        "this workspace was made by a newer dplib; in an up-to-date clone of dplib, run "
        "`pip install --upgrade .`"
        if is_newer
        else OLD_WORKSPACE
    )


def has_copied_code(folder: Path = Path()) -> bool:
    """Whether a folder has the stages' code: a workspace of format 1, or a clone of dplib."""
    return (folder / "tasks/__main__.py").exists()
