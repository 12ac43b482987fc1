"""dplib.json: a workspace's format and identity. It is in git, so a clone or a copy has it too."""

from datetime import date
from hashlib import sha256
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dplib.errors import InputError
from dplib.files import write_json
from dplib.workspace.format import DAMAGED, FORMAT_VERSION, STAMP, check_format
from dplib.workspace.paths import state_path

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
    """Read dplib.json, and refuse another format."""
    try:
        return Stamp.model_validate(check_format(folder, oldest))
    except ValidationError:
        raise InputError(DAMAGED) from None
