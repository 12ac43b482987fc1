"""Work out all that a request for erasure changes, and then carry it out.

The list comes first, and each file is replaced in one step. So an interrupted run loses nothing,
and a second one finds by the list what is left.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout

from dplib.data.erased import ErasedUnits, id_hashes, keyed_hash
from dplib.data.hashes import true_path
from dplib.data.identity import file_hashes
from dplib.data.series.config import SeriesDataset
from dplib.data.series.unit_files import names_of_owner
from dplib.erasure.data_files import (
    Change,
    Search,
    Target,
    is_under,
    named_folders,
    put_in_place,
    remove_partial_files,
)
from dplib.erasure.dvc_cache import CachePlan, clean_cache, plan_cache
from dplib.erasure.edits import DataFile, find_edit
from dplib.erasure.identity import OwnHashes
from dplib.erasure.mentions import Mentions, is_distinctive, workspace_files
from dplib.errors import InputError
from dplib.files import read_json
from dplib.ledger.erasures import ErasureList, add_erasures, forget_files, forget_hashes
from dplib.ledger.ledger import Ledger
from dplib.params.fields import fold
from dplib.params.loading import Params
from dplib.startup import shareable_files
from dplib.workspace.accounts import account_of, is_sample
from dplib.workspace.erasures import (
    column_entries,
    column_label,
    labels_of,
    listed_under,
    open_erasures,
    own_labels,
    refuse_other_columns,
    shared_labels,
)
from dplib.workspace.ledgers import open_ledger
from dplib.workspace.paths import DATA, RELEASES, out
from dplib.workspace.stamp import read_stamp

# The next run makes these again. Without out/plan/ingest, that run starts at `plan`.
_DERIVED = [out("plan", "ingest"), out("ingest"), out("validate"), out("jobs")]
_REMADE = [out("predict"), out("report")]  # which may name files, and so ids
_SIMULATED = "simulated.db"  # models pre-trained on made-up homes
_MANAGED = [DATA, RELEASES, *map(Path, (".dvc", ".dplib", "mlruns"))]
_TRIALS = Path(".dvc/tmp/exps")
_DVC_RUNS = Path(".dvc/tmp/rwlock")


@dataclass
class Erasure:
    """One request, and what it will change. Nothing is changed until `carry_out`."""

    params: Params
    name: str
    ids: Sequence[str]
    is_alone: bool = False  # whether only the data sets that share its budget count
    reaches_outside: bool = False
    # Why the ledger may still hold hashes of the units' records, as `carry_out` finds.
    has_unread_records: bool = field(default=False, init=False)
    has_needed_hashes: bool = field(default=False, init=False)
    _states: dict[Path, tuple[int, int]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.params.dataset(self.name).unit:
            raise InputError(
                f"{self.name} has no `unit`, so dplib cannot tell whose a record is. Remove the "
                "records from its files yourself, run `dvc repro` and `dvc gc --workspace`, and "
                "delete out/cache"
            )
        if not all(id.strip() for id in self.ids):
            raise InputError("an id is empty; give each as the files have it, after --unit")
        refuse_other_columns(self.erasures, self.params, self.name)
        if not any(target.name == self.name for target in self.targets):
            raise InputError(f"no unit of {self.name} has been erased yet; name one with --unit ID")

    @cached_property
    def ledger(self) -> Ledger:
        return open_ledger(self.params)

    @cached_property
    def related(self) -> list[str]:
        """The data sets that share a file or a budget with this one, itself included."""
        params, own = self.params, self.params.datasets[self.name]
        account, files = account_of(params, self.name), {*own.paths}
        files -= {own.public_path, *own.side_paths}
        return [
            name
            for name, other in params.datasets.items()
            if files.intersection(other.paths)
            or self.ledger.are_tied(account, account_of(params, name))
        ]

    @cached_property
    def namesakes(self) -> list[str]:
        """This data set, and the private ones whose `unit` has the same name."""
        unit, datasets = fold(self.params.datasets[self.name].unit or ""), self.params.datasets
        return [
            name
            for name, other in datasets.items()
            if name == self.name or (fold(other.unit or "") == unit and not other.public)
        ]

    @cached_property
    def erasures(self) -> ErasureList:
        """The workspace's list, with the units of this request."""
        return self._with_ids(open_erasures().with_key(), self.ids)

    def _with_ids(self, erasures: ErasureList, ids: Sequence[str]) -> ErasureList:
        key, entries = min(erasures.keys), set(erasures.entries)
        columns = set(erasures.columns)
        for name in self.namesakes:
            dataset = self.params.datasets[name]
            for id in ids:
                # Unrelated data sets often have ids that count from 1.
                is_everywhere = is_distinctive(id) and not self.is_alone
                if not (is_everywhere or name in self.related):
                    continue
                labels = own_labels(name, dataset) + [column_label(dataset)] * is_everywhere
                columns |= column_entries(key, name, dataset)
                hashes = id_hashes(key, self._names(name, id))
                entries.update(
                    (keyed_hash(key, label), each) for label in labels for each in hashes
                )
        return replace(erasures, entries=frozenset(entries), columns=frozenset(columns))

    def _names(self, name: str, id: str) -> list[str]:
        dataset = self.params.datasets[name]
        if isinstance(dataset, SeriesDataset) and dataset.is_by_file:
            return names_of_owner(id, dataset)
        return [id]

    @cached_property
    def targets(self) -> list[Target]:
        """Every data set with a list, so that each run also finishes all earlier requests."""
        targets = []
        for name, dataset in self.params.datasets.items():
            erased = listed_under(self.erasures, labels_of(self.erasures, name, dataset), dataset)
            if dataset.unit and erased:
                shared = shared_labels(self.erasures, dataset)
                everywhere = listed_under(self.erasures, shared, dataset)
                targets.append(Target(name, dataset, erased, everywhere))
        return targets

    @cached_property
    def _search(self) -> Search:
        return Search(self.params, self.targets)

    @cached_property
    def _present(self) -> list[DataFile]:
        return self._search.present_files(workspace_files([*self.derived, *_MANAGED]))

    @cached_property
    def changes(self) -> list[Change]:
        """The present files that hold an erased unit."""
        self._states = {file.path: _state(file.path) for file in self._present}
        return self._search.changes(self._present)

    @property
    def has_public_files(self) -> bool:
        """Whether some of this data set's own files stay because they are another's public ones."""
        path = self.params.datasets[self.name].path
        own = (file.name for file in self._present if is_under(file.name, path))
        return any(map(self._search.is_public, own))

    def is_out_of_reach(self, change: Change) -> bool:
        """Whether a file lies outside the workspace, where others may rely on it."""
        is_inside = self._real_path(change).is_relative_to(Path.cwd().resolve())
        return not (is_inside or self.reaches_outside)

    def _real_path(self, change: Change) -> Path:
        """Through any links, but for DVC's own, which lead into its cache."""
        path = change.file.path
        is_dvcs = path.resolve().is_relative_to(self.cache.store.cache.resolve())
        return path.parent.resolve() / path.name if is_dvcs else path.resolve()

    @cached_property
    def cache(self) -> CachePlan:
        return plan_cache(self._search)

    @property
    def staying(self) -> set[str]:
        """The hashes of the present files that cannot be changed."""
        stuck = (each for each in self.changes if each.obstacle and each.file.path.is_file())
        return {self._search.digest(each.file.path) for each in stuck}

    @cached_property
    def derived(self) -> list[Path]:
        """The tables, caches and copies that were made from the data, whoever is in them."""
        cached = (each for each in out("cache").glob("*") if each.name != _SIMULATED)
        trials = (*_TRIALS.glob("tmp*"), *_TRIALS.glob("standalone/tmp*"))
        return [*filter(Path.exists, _DERIVED), *sorted(cached), *trials]

    @cached_property
    def spellings(self) -> set[str]:
        """Each erased id, as every file that was searched has it."""
        _ = self.changes, self.cache
        return {id for each in self.targets for id in (*each.erased.seen, *each.everywhere.seen)}

    @cached_property
    def mentions(self) -> Mentions:
        return Mentions({*self.ids, *self.spellings})

    def spellings_of(self, id: str) -> list[str]:
        """How the files write one id of this request. Empty if none has it."""
        is_exact = self.params.datasets[self.name].similar_ids == "different"
        one = ErasedUnits({"": id_hashes("", self._names(self.name, id))}, is_exact)
        return [each for each in self.spellings if one.has(*self._names(self.name, each))]

    def carry_out(self) -> None:
        """A file that turns out not to be rewritable gets an `obstacle`, and stays as it is."""
        self._record()
        self._forget_file_names()
        self._forget_records()
        for path in self.derived:
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        remove_partial_files({self._real_path(change).parent for change in self.changes})
        rewritten, kept = {}, {*named_folders(self.params.datasets)}
        done: set[Path] = set()
        for change in self.changes:
            if not (change.obstacle or self.is_out_of_reach(change)):
                if (real := self._real_path(change)) in done and not self._search_again(change):
                    continue
                done.add(real)
                old = "" if change.deletes else self._search.digest(change.file.path)
                if new := self._change_file(change, kept):
                    rewritten[old] = new
        clean_cache(self.cache, rewritten, self.staying)
        for file in (file for folder in _REMADE for file in folder.rglob("*")):
            if file.is_file() and self.mentions.in_file(file):
                file.unlink()
        if self._deleted:
            _remove_dvcs_index()

    @property
    def _deleted(self) -> set[Path]:
        """The files that go whole, from any version. Their names may be ids."""
        earlier = (change for version in self.cache.versions for change in version.changes)
        return {change.file.name for change in (*self.changes, *earlier) if change.deletes}

    def _record(self) -> None:
        if not self.ids:
            return
        stamp, request = read_stamp(), uuid4().hex
        written = [each for id in self.ids for each in self.spellings_of(id)]
        erasures = replace(self._with_ids(self.erasures, written), requests=frozenset([request]))
        add_erasures(self.ledger, stamp.scope, erasures)
        with shareable_files():
            stamp.model_copy(update={"workspace": stamp.scope, "erasure": request}).write()

    def _forget_file_names(self) -> None:
        """The ledger knows data by its files' paths, and images by hashes of those."""
        paths = {*map(true_path, self._deleted)}
        paths |= {sha256(f"{path}/".encode()).hexdigest() for path in paths}

        def is_unwanted(path: str) -> bool:
            is_named = self.mentions.in_text(path) or self._search.is_named_for_erased(Path(path))
            return path in paths or is_named

        forget_files(self.ledger, read_stamp().scope, is_unwanted)

    def _forget_records(self) -> None:
        """This precedes any change to a file, since only the files can give the hashes."""
        own = OwnHashes(self._search, self.targets)
        own.add(self._present, self.changes)
        for version in self.cache.versions:
            own.add(version.files, version.changes)
        self.has_unread_records = own.has_unread_files
        self.has_needed_hashes = not forget_hashes(self.ledger, own.hashes)

    def _search_again(self, change: Change) -> bool:
        """Whether a file that was changed under another name, through a link, needs more cuts."""
        file = change.file
        if not file.path.exists():
            file.path.unlink(missing_ok=True)
            return False
        self._states[file.path] = _state(file.path)
        change.edits = [edit for each in change.edits if (edit := find_edit(file, each.finder))]
        return bool(change.edits)

    def _change_file(self, change: Change, kept: set[Path]) -> Path | None:
        path = change.file.path
        if path.is_symlink():
            change.file = replace(change.file, path=self._real_path(change))
        written = None
        try:
            written = change.write(change.file.path.parent)
            if _state(path) != self._states[path]:
                raise InputError("it changed while it was being read")
            if written:
                _note_if_sample(path, written)
            put_in_place(change, written, kept)
        except (InputError, OSError) as error:
            change.obstacle = getattr(error, "strerror", None) or str(error)
            return None
        finally:
            if written:
                written.unlink(missing_ok=True)
        return written and change.file.path


@contextmanager
def without_runs() -> Iterator[None]:
    """Refuse to work beside a run of the pipeline, and keep a scheduled one from starting."""
    busy = InputError("the pipeline is running in this workspace; erase when it has finished")
    out("").mkdir(exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(out("flow.lock"), timeout=0))
        except Timeout:
            raise busy from None
        if any(map(_is_alive, _dvc_processes())):
            raise busy
        yield


def _dvc_processes() -> Iterator[int]:
    """DVC notes there which processes are reading and writing each file of the pipeline."""
    with suppress(OSError, ValueError):
        held = read_json(_DVC_RUNS)
        yield from (each["pid"] for each in held.get("write", {}).values())
        yield from (each["pid"] for readers in held.get("read", {}).values() for each in readers)


def _is_alive(process: int) -> bool:
    if os.name != "posix":  # where any signal would end the process
        return False
    with suppress(ProcessLookupError):
        with suppress(PermissionError):  # another user's
            os.kill(process, 0)
        return True
    return False


def _state(path: Path) -> tuple[int, int]:
    return (found := path.stat()).st_size, found.st_mtime_ns


def _note_if_sample(old: Path, new: Path) -> None:
    """The samples have a budget of their own, and must keep it when a made-up unit is erased."""
    if (stamp := read_stamp()).samples and is_sample(file_hashes(str(old)), stamp):
        edited = (*stamp.edited_samples, sha256(new.read_bytes()).hexdigest())
        with shareable_files():
            stamp.model_copy(update={"edited_samples": edited}).write()


def _remove_dvcs_index() -> None:
    """DVC keeps the name of every file in a folder outside the workspace, and can do without it."""
    if Path(".dvc").is_dir():
        code = "from dvc.repo import Repo; print(Repo().site_cache_dir)"
        asked = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
        folder = Path(asked.stdout.strip())
        if not asked.returncode and folder.parent.name == "repo":
            shutil.rmtree(folder, ignore_errors=True)
