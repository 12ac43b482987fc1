"""Bring a workspace of an earlier dplib to the present format. Each step may be run again."""

import subprocess
from hashlib import sha256
from pathlib import Path

from dplib.errors import InputError
from dplib.params.loading import load_params
from dplib.upgrade.charges import OldLedger, store_paid_models
from dplib.upgrade.code import BACKUP, edited_files, replace_code
from dplib.workspace.ledgers import needs_upgrade, open_to_charge, read_note
from dplib.workspace.paths import close_private_files, template
from dplib.workspace.stamp import STAMP, Stamp, has_copied_code, read_stamp


def upgrade(force: bool = False, ledger_lost: bool = False) -> list[str]:
    """Migrate the workspace in the current folder, and return what to tell the user.

    With `force`, files that the user has edited are set aside. With `ledger_lost`, it goes on
    although no ledger has the charges of the workspace's models.
    """
    stamp = read_stamp() if STAMP.exists() else None  # this refuses a newer one
    params, said = load_params(), []
    has_old_code = has_copied_code() and Path.cwd().resolve() != template()
    if has_old_code and Path("dplib/__init__.py").exists():
        raise InputError(
            "this is a clone of dplib itself; update it with git, and use its own dplib"
        )
    if not (stamp or has_old_code or Path("dvc.yaml").exists()):
        raise InputError("this folder is not a workspace; make one with `dplib init DIR`")
    edited = edited_files() if has_old_code or not stamp else []
    if edited and not force:
        raise InputError(
            "these files were edited or added, and the upgrade replaces them with dplib's own: "
            f"{', '.join(edited)}. Nothing was changed. To go on, and keep yours in {BACKUP}/, run "
            "`dplib upgrade --force`"
        )
    is_old = has_old_code or not stamp
    if not (is_old or needs_upgrade(read_note())):
        store_paid_models(open_to_charge(params))  # the last step, if one was cut short there
        return ["This workspace is up to date."]

    stamp = stamp or Stamp(workspace=_identity())
    old = OldLedger.find(stamp, ledger_lost)
    old.scope_shared_marks()
    stamp.write()
    changed = replace_code(edited) if is_old else []
    _git("add", "--all", "--", str(STAMP), *changed)  # or `git clean` would undo half of it
    close_private_files()
    if moved := old.merge():
        said.append(f"Its ledger's {moved} charges are now in {old.target}. Back that folder up.")
    store_paid_models(open_to_charge(params))
    _git("add", "--", str(STAMP))  # it now names the ledger
    if edited:
        said.append(f"The files that you had edited are in {BACKUP}/.")
    return ["The workspace is upgraded. Commit the changes, and run `dvc repro`.", *said]


def _identity() -> str:
    """Derive the workspace's id from its first commit, so that all its clones get the same."""
    roots = _git("rev-list", "--max-parents=0", "--first-parent", "HEAD")
    place = _git("rev-parse", "--show-prefix")
    return sha256(f"{roots} {place}".encode()).hexdigest()[:32] if roots else Stamp().scope


def _git(*arguments: str) -> str:
    done = subprocess.run(["git", *arguments], capture_output=True, text=True, check=False)
    return "" if done.returncode else done.stdout.strip()
