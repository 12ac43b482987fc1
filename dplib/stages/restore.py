"""Put back any release that is not what its receipt says."""

import sys
from collections.abc import Collection
from contextlib import suppress

from dplib.errors import InputError
from dplib.privacy.statement import Statement
from dplib.release.folder import STATEMENT, altered_files, read_statement
from dplib.stages.plan import planned
from dplib.stages.trained import read_receipt, receipt_path
from dplib.workspace.paths import RELEASES


def restore(but: Collection[str] = ()) -> None:
    """Put back each release that is not what its receipt says, as when it was deleted."""
    RELEASES.mkdir(exist_ok=True)
    for name in planned().experiments:
        if name in but or not receipt_path(name).is_file():
            continue
        receipt = read_receipt(name)
        is_lost = receipt.not_promoted and not (RELEASES / name / STATEMENT).exists()
        if is_lost or (receipt.statement and not is_in_place(name, receipt.statement)):
            print(f"Putting back {RELEASES / name}, which was removed or changed", file=sys.stderr)
            from dplib.stages.release import release  # slow to load, and seldom needed

            release(name)


def is_in_place(name: str, stated: Statement) -> bool:
    """Whether release/NAME has this statement, and the files that it covers."""
    with suppress(InputError):
        statement = read_statement(RELEASES / name)
        return statement == stated and not altered_files(RELEASES / name, statement)
    return False
