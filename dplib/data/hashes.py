"""What readers and the ledger agree on about a data set's hashes. It loads no data library."""

import os
from pathlib import Path

# The prefix of a hash that unrelated data sets may share, and that the ledger therefore ignores.
WEAK = "weak:"
# The SHA-256 of the homes and of the notes. Simulated data needs no lasting budget.
SAMPLE_HASHES = {
    "f0353392904deb33f6e663131704f1ea5df387df7098aa6f521dadb50f159fb2",
    "ce10acf1d7c0a9daf34351ffa8411da9eed17b4e269fa737e1e613c323d8e51e",
}


def true_path(path: str | Path) -> str:
    """A path relative to the workspace, with any links resolved."""
    return Path(os.path.relpath(os.path.realpath(Path(path).expanduser()))).as_posix()
