"""Bring a workspace of format 1 to the present format. Each step may be run again.

Such a workspace has a copy of the code and the graph, which are replaced. It may also have a ledger
of its own, whose charges and paid models go into the user's ledger.
"""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

from dplib import clock
from dplib.errors import InputError
from dplib.files import read_json, write_file, write_json
from dplib.ledger.file import LedgerFile
from dplib.ledger.ledger import Ledger
from dplib.ledger.store import Database, insert, select
from dplib.ledger.transfer import merge_accounts
from dplib.params.datasets import CIRCUMSTANCES
from dplib.params.loading import load_params
from dplib.privacy.statement import Statement
from dplib.release.folder import STATEMENT, read_statement
from dplib.stages.paid import deposit, files_in
from dplib.stages.plan import planned
from dplib.stages.schedule import Lineage
from dplib.stages.trained import RUN, parse_run, receipt_path, release_settings
from dplib.workspace.accounts import LOCAL, account_of
from dplib.workspace.dvc import DvcStore, StoredTraining, dvc_hash, git_output, run_git
from dplib.workspace.format import FORMAT_VERSION, STAMP, has_copied_code
from dplib.workspace.layout import POINTERS, add_pointers, version_data_after_plan
from dplib.workspace.ledgers import (
    NOTE,
    OLD_LEDGER,
    chosen_ledger,
    named_ledger,
    needs_upgrade,
    open_to_charge,
    read_note,
)
from dplib.workspace.paths import DATA, RELEASES, close_private_files, out, state_path, template
from dplib.workspace.sources import WATCHED, write_watched
from dplib.workspace.stamp import Stamp, read_stamp

_BACKUP = Path("before-upgrade")
_GRAPH, _PACKAGES = "dvc.yaml", ("flows", "tasks")
_COPIED = Path(__file__).parent / "workspace" / "format-1.json"  # the hash of each copied file
_GRAPH_2 = "f2702ded506191c46e5a5201043f4a83"  # the hash of dvc.yaml in format 2
_SCOPED = re.compile(r"@[0-9a-f]{32}$")


def upgrade(force: bool = False, ledger_lost: bool = False) -> list[str]:
    """Migrate the workspace in the current folder, and return what to tell the user.

    With `force`, files that the user has edited are set aside. With `ledger_lost`, it goes on
    although no ledger has the charges of the workspace's models.
    """
    stamp = read_stamp(oldest=2) if STAMP.exists() else None  # this refuses a newer one
    params, said = load_params(), []
    has_old_code = has_copied_code() and Path.cwd().resolve() != template()
    if has_old_code and Path("dplib/__init__.py").exists():
        raise InputError(
            "this is a clone of dplib itself; update it with git, and use its own dplib"
        )
    if not (stamp or has_old_code or Path("dvc.yaml").exists()):
        raise InputError("this folder is not a workspace; make one with `dplib init DIR`")
    is_old = has_old_code or not stamp or stamp.format_version < FORMAT_VERSION
    edited = _edited_files() if is_old else []
    if edited and not force:
        raise InputError(
            "these files were edited or added, and the upgrade replaces them with dplib's own: "
            f"{', '.join(edited)}. Nothing was changed. To go on, and keep yours in {_BACKUP}/, "
            "run `dplib upgrade --force`"
        )
    if not (is_old or needs_upgrade(read_note())):
        _store_paid_models(open_to_charge(params))  # the last step, if one was cut short there
        return ["This workspace is up to date."]

    if stamp and stamp.format_version == 2 and not (has_old_code or needs_upgrade(read_note())):
        changed = _replace_code(edited)
        _present_format(stamp).write()  # last, so that an interrupted upgrade resumes
        run_git("add", "--all", "--", str(STAMP), *changed)
        _store_paid_models(ledger := open_to_charge(params))
        _keep_in_service(ledger)
        return _done([], edited)

    stamp = _present_format(stamp or Stamp(workspace=_identity()))
    old = _OldLedger.find(stamp, ledger_lost)
    old.scope_shared_marks()
    stamp.write()
    changed = _replace_code(edited) if is_old else []
    run_git("add", "--all", "--", str(STAMP), *changed)  # or `git clean` would undo half of it
    close_private_files()
    if moved := old.merge():
        said.append(f"Its ledger's {moved} charges are now in {old.target}. Back that folder up.")
    _store_paid_models(ledger := open_to_charge(params))
    _keep_in_service(ledger)
    run_git("add", "--", str(STAMP))  # it now names the ledger
    return _done(said, edited)


def _present_format(stamp: Stamp) -> Stamp:
    day = stamp.upgraded or clock.today()
    return stamp.model_copy(update={"format_version": FORMAT_VERSION, "upgraded": day})


def _done(said: list[str], edited: list[str]) -> list[str]:
    kept = [f"The files that you had edited are in {_BACKUP}/."] if edited else []
    return ["The workspace is upgraded. Commit the changes, and run `dvc repro`.", *said, *kept]


def _identity() -> str:
    """Derive the workspace's id from its first commit, so that all its clones get the same."""
    roots = git_output("rev-list", "--max-parents=0", "--first-parent", "HEAD")
    place = git_output("rev-parse", "--show-prefix")
    return sha256(f"{roots} {place}".encode()).hexdigest()[:32] if roots else Stamp().scope


def _edited_files() -> list[str]:
    """List the files that the upgrade would replace, and that the user has edited or added."""
    old = read_json(_COPIED)
    new = {name: _hash(content.encode()) for name, content in POINTERS.items()}
    new[_GRAPH] = _hash((template() / _GRAPH).read_bytes())
    return [
        name
        for name in _present()
        if _hash(Path(name).read_bytes()) not in (old.get(name), new.get(name), _GRAPH_2)
    ]


def _replace_code(edited: list[str]) -> list[str]:
    """Back up the `edited` files and replace the code. Returns the paths to add to git."""
    for name in edited:
        write_file(_BACKUP / name, Path(name).read_bytes())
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


@dataclass(frozen=True)
class _OldLedger:
    """The workspace's `own` ledger file, if it has one, and the `target` that replaces it."""

    own: Ledger | None
    target: Ledger
    scope: str

    @classmethod
    def find(cls, stamp: Stamp, is_lost: bool) -> Self:
        """Find both ledgers, and refuse if a model of the workspace has a charge in neither."""
        target, note, file = named_ledger(), read_note(), LedgerFile(state_path(OLD_LEDGER))
        if stamp.ledger not in (None, target.identity()):
            raise InputError(
                f"this workspace's budgets are in the ledger with the id {stamp.ledger}, and "
                f"{target} is not that one; name its place in DPLIB_HOME or DPLIB_LEDGER"
            )
        own = Ledger(file) if file.version == 4 and Ledger(file) != target else None
        used = note.ledger if note.is_server else str(state_path(note.ledger or OLD_LEDGER))
        is_there = note.is_server or Path(used).is_file()
        if note.format_version == 1 and is_there and used not in (str(file), str(target)):
            raise InputError(
                f"this workspace uses the ledger {note.ledger}; name that in DPLIB_LEDGER, and run "
                "`dplib upgrade` again"
            )
        known = {charge.id for each in (own, target) if each for charge in each.charges()}
        if not is_lost and {note.charge, *_paid_for()} - {None} - known:
            raise InputError(
                f"this workspace has models that no charge in {file} or {target} paid for, so what "
                "was spent is unknown. Restore its ledger, name it in DPLIB_LEDGER, or first "
                "upgrade the clone that has it. If it is lost for good, lower each budget by all "
                f"that was spent, move the releases out of {RELEASES}/, and run "
                "`dplib upgrade --ledger-lost`"
            )
        return cls(own, target, stamp.scope)

    def scope_shared_marks(self) -> None:
        """In a ledger that the user chose, tie this workspace's data sets to their accounts."""
        if chosen_ledger():
            with self.target.store.transaction() as database:
                _scope(database, self.scope)

    def merge(self) -> int:
        """Add the own file's accounts to the target, set the file aside, and count its charges."""
        moved = 0
        if self.own:
            scoped = self.own.dry_run()
            with scoped.store.transaction() as database:
                # Unscoped names would match the data sets of every other old workspace.
                old = [(mark,) for mark in _scope(database, self.scope, replacing=True)]
                database.executemany("DELETE FROM marks WHERE mark = ?", old)
                numbers = {row["account"] for row in select(database, "SELECT account FROM marks")}
            moved = merge_accounts(scoped, self.target, numbers)
            file = state_path(OLD_LEDGER)
            file.replace(file.with_name("ledger-before-upgrade.db"))
            if Path(str(self.target)).parent != file.parent:
                shutil.rmtree(file.parent / "checkpoints", ignore_errors=True)
        if read_note().format_version == 1:
            state_path(NOTE).unlink()
        return moved


def _store_paid_models(ledger: Ledger) -> None:
    """Store in the ledger each model that DVC or the workspace has, and its unit of privacy."""
    dvc, units = DvcStore(), {}
    trainings = [(dvc.folder(each.output), _settings(dvc, each)) for each in dvc.trainings()]
    trainings += [(files_in(folder), None) for folder in out("train").glob("*")]
    for files, settings in trainings:
        deposit(ledger, files or {}, settings)
        for run in (read_json(path) for name, path in (files or {}).items() if name.endswith(RUN)):
            units[run["id"]] = run["config"]["data"].get("unit")
    units = {each.id: each.unit for each in _statements()} | units
    with ledger.store.transaction() as database:
        query = "UPDATE charges SET unit = ? WHERE unit IS NULL AND (id = ? OR fingerprint = ?)"
        rows = [(unit, id, f"metrics:{id}") for id, unit in units.items() if unit]
        database.executemany(query, rows)


def _keep_in_service(ledger: Ledger) -> None:
    """Let each experiment's last model stay, though the data may have changed since."""
    params, dvc, last_run = load_params(), DvcStore(), {}
    with suppress(OSError, ValueError):  # in a new clone
        last_run = planned().datasets
    for name, experiment in params.experiments.items():
        dataset = params.datasets[experiment.dataset]
        settings = out("plan", "release") / f"{name}.json"
        if receipt_path(name).is_file() and dvc.ran_with(f"release@{name}", settings):
            known = {"settings": release_settings(name)} | read_json(receipt_path(name))
            write_json(receipt_path(name), known)
        if last_run.get(experiment.dataset, dataset).meaning() != dataset.meaning():
            continue
        folders = [
            files_in(out("train", name)),
            *(dvc.folder(t.output) for t in dvc.trainings(name)),
        ]
        runs = [parse_run(name, each[RUN].read_bytes()) for each in folders if each and RUN in each]
        if dataset.public or not runs:
            continue
        run = max(runs, key=lambda each: each.ended)
        then, now = type(dataset.format).model_validate(run.config["data"]), dataset.format
        # A training does not record the seed of its split, so only a digest can vouch for another.
        digests = out("validate", experiment.dataset) / "digests.json"
        is_vouched = digests.is_file() and run.data_digest.startswith(read_json(digests)["train"])
        is_same = then.model_dump(exclude=CIRCUMSTANCES) == now.model_dump(exclude=CIRCUMSTANCES)
        if is_same and (is_vouched or not dataset.meaning().get("split", {}).get("seed")):
            account = account_of(params, experiment.dataset)
            Lineage(params, name, ledger, account, {"train": run.data_digest}).adopt()


def _settings(dvc: DvcStore, training: StoredTraining) -> dict[str, Any] | None:
    for file in (dvc.file(training.settings), out("plan", "train") / f"{training.name}.json"):
        if file.is_file() and dvc_hash(file.read_bytes()) == training.settings:
            return read_json(file)
    return None


def _scope(database: Database, scope: str, replacing: bool = False) -> list[str]:
    """Add a copy of each name and path mark, scoped to this workspace. Returns the originals."""

    def is_old(mark: str) -> bool:
        return mark.startswith(LOCAL) and not _SCOPED.search(mark)

    rows = [row for row in select(database, "SELECT * FROM marks") if is_old(row["mark"])]
    insert(database, "marks", *(row | {"mark": f"{row['mark']}@{scope}"} for row in rows))
    for row in select(database, "SELECT id, declared FROM charges"):
        declared = set(json.loads(row["declared"]))
        if old := set(filter(is_old, declared)):
            declared = (declared - old if replacing else declared) | {f"{m}@{scope}" for m in old}
            query = "UPDATE charges SET declared = ? WHERE id = ?"
            database.execute(query, (json.dumps(sorted(declared)), row["id"]))
    return [row["mark"] for row in rows]


def _paid_for() -> Iterator[str]:
    """Yield the ids of the workspace's private models."""
    yield from (each.id for each in _statements() if not each.public_data)
    for run in map(read_json, out("train").glob(f"*/{RUN}")):
        if run["mechanism"] and not run["public"]:
            yield run["id"]


def _statements() -> list[Statement]:
    found = (read_statement(file.parent) for file in RELEASES.glob(f"[!.]*/{STATEMENT}"))
    return [each for each in found if each.spent_before is not None]  # `fit` charges no ledger
