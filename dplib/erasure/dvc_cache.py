"""Remove erased units from DVC's cache, and keep the other units' earlier data there.

The cache names each file by its hash, so a version of data/ that held a unit is replaced by a new
version without it. DVC's run cache has only hashes and the names of stages, and stays as it is.
"""

import io
import json
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl
from ruamel.yaml import YAML

from dplib.data.io.files import POLARS_ERRORS
from dplib.erasure.data_files import Change, Search, md5_of, partial_file, remove_partial_files
from dplib.erasure.edits import DataFile
from dplib.errors import InputError
from dplib.files import read_json, write_file, write_json
from dplib.startup import shareable_files
from dplib.workspace.dvc import DvcStore, dvc_hash, git_output
from dplib.workspace.paths import DATA, state_path

VERSIONS = ".dplib/data-versions.json"  # each replaced version's hash, and that of its successor

Listing = dict[str, str]  # a folder's files, each with its hash

_DATA_DVC = Path(f"{DATA}.dvc")
_FOLDER_HASH = re.compile(r"\b[0-9a-f]{32}\.dir\b")
_INGESTED_COLUMN = re.compile(r"value_0|pixels|input_0|(number|category):.*")


@dataclass
class Version:
    """A version of data/ that holds an erased unit."""

    digest: str
    listing: Listing
    files: list[DataFile]
    changes: list[Change]


@dataclass
class CachePlan:
    """What will change in DVC's cache."""

    store: DvcStore = field(default_factory=DvcStore)
    versions: list[Version] = field(default_factory=list)
    tables: list[Path] = field(default_factory=list)  # written by `ingest` and `validate`
    needed: set[str] = field(default_factory=set)  # by folders that stay as they are
    unsearched: int = 0  # files of earlier versions that could not be read

    @property
    def is_shared(self) -> bool:
        """Whether other projects may keep their files in the cache."""
        return not self.store.cache.resolve().is_relative_to(Path.cwd().resolve())

    def lost_files(self, present: set[str]) -> set[Path]:
        """The earlier files that go with other units' data in them, by their names."""
        changes = (change for version in self.versions for change in version.changes)
        stuck = (c.file for c in changes if c.obstacle and c.file.path.is_file())
        return {file.name for file in stuck if _digest_at(file.path) not in present}


def plan_cache(search: Search) -> CachePlan:
    """Search every version of data/ in the cache, and list the tables that were made from them."""
    plan = CachePlan()
    objects = {_digest_at(path): path for path in plan.store.cache.glob("files/md5/??/[!.]*")}
    listings = {digest: _read_listing(path) for digest, path in objects.items() if ".dir" in digest}
    known, tables = _known_versions() if listings else set(), dict[str, None]()
    for digest, listing in listings.items():
        if _is_ingested(listing):
            held = (
                md5 for name, md5 in listing.items() if name.endswith((".parquet", "marks.json"))
            )
            tables |= dict.fromkeys([*held, digest])
            continue
        files = [DataFile(DATA / name, plan.store.file(md5)) for name, md5 in listing.items()]
        is_data = digest in known or (
            not plan.is_shared and any(search.reads(f.name) for f in files)
        )
        found = search.changes(files) if is_data else []
        changes = [change for change in found if change.edits]
        plan.unsearched += len(found) - len(changes)
        if changes:
            plan.versions.append(Version(digest, listing, files, changes))
        changed = {change.file.name for change in changes}
        plan.needed.update(md5 for name, md5 in listing.items() if DATA / name not in changed)
    listed = {md5 for listing in listings.values() for md5 in listing.values()}
    loose = (digest for digest in objects.keys() - listed - listings.keys())
    tables |= dict.fromkeys(digest for digest in loose if _is_ingested_file(objects[digest]))
    plan.tables = [objects[each] for each in tables if each in objects and each not in plan.needed]
    return plan


def clean_cache(plan: CachePlan, rewritten: Mapping[str, Path], present: set[str]) -> None:
    """Store each new version before any file of an old one is deleted.

    `rewritten` has the new content of the present files, by the hash of the old. `present` has the
    hashes of the files that are still in data/, which may be links into the cache.
    """
    store, stored = plan.store, dict[tuple[Path, Path], str | None]()
    remove_partial_files([store.cache])
    successors = _successors()
    for version in plan.versions:
        listing = dict(version.listing)
        for change in version.changes:
            name, key = change.file.name.relative_to(DATA), (change.file.name, change.file.path)
            if key not in stored:
                stored[key] = _store_cleaned(change, store, rewritten, present)
            listing[name.as_posix()] = stored[key] or ""
        plan.needed.update(listing.values())
        entries = [
            {"md5": listing[name], "relpath": name} for name in sorted(listing) if listing[name]
        ]
        content = json.dumps(entries, sort_keys=True).encode()
        if (digest := f"{dvc_hash(content)}.dir") != version.digest:
            write_file(store.file(digest), content)
            shutil.copymode(store.file(version.digest), store.file(digest))
            successors.setdefault(version.digest, digest)
        plan.needed.add(digest)
    if successors:
        write_json(state_path(VERSIONS), {old: _latest(old, successors) for old in successors})
        _point_to_successor(successors, store)
    for version in plan.versions:
        for path in (*(change.file.path for change in version.changes), store.file(version.digest)):
            if _digest_at(path) not in plan.needed:
                path.unlink(missing_ok=True)
    for path in plan.tables:
        path.unlink(missing_ok=True)


def _store_cleaned(
    change: Change, store: DvcStore, rewritten: Mapping[str, Path], present: set[str]
) -> str | None:
    """The hash of a file's new content, or None if nothing is left of it."""
    old = _digest_at(change.file.path)
    if change.obstacle or not change.file.path.is_file():
        return old if old in present else None
    written: Path | None
    if old in rewritten:
        shutil.copyfile(rewritten[old], written := partial_file(store.cache))
    else:
        try:
            written = change.write(store.cache)
        except InputError:  # the user was not told that it would be lost, so it is named later
            return old
    if written is None:
        return None
    digest = md5_of(written)
    shutil.copymode(change.file.path, written)
    store.file(digest).parent.mkdir(exist_ok=True)
    written.replace(store.file(digest))
    return digest


def _successors() -> dict[str, str]:
    return read_json(state_path(VERSIONS)) if state_path(VERSIONS).is_file() else {}


def _latest(digest: str, successors: Mapping[str, str]) -> str:
    for _ in successors:
        digest = successors.get(digest, digest)
    return digest


def _point_to_successor(successors: Mapping[str, str], store: DvcStore) -> None:
    """Or `dvc checkout` would fail, and `dvc pull` would bring the unit back."""
    yaml = YAML()
    tracked = yaml.load(_DATA_DVC) if _DATA_DVC.is_file() else {"outs": [{}]}
    folder = tracked["outs"][0]
    if folder.get("md5") in successors:
        folder["md5"] = _latest(folder["md5"], successors)
        files = [*map(store.file, _read_listing(store.file(folder["md5"])).values())]
        folder["size"] = sum(file.stat().st_size for file in files if file.is_file())
        folder["nfiles"] = len(files)
        yaml.dump(tracked, text := io.BytesIO())
        with shareable_files():
            write_file(_DATA_DVC, text.getvalue())


def _known_versions() -> set[str]:
    """The versions that data.dvc has named on any branch or in any trial, and their successors."""
    history = git_output("log", "--all", "--reflog", "--patch", "--format=", "--", str(_DATA_DVC))
    now = _DATA_DVC.read_text() if _DATA_DVC.is_file() else ""
    return {*_FOLDER_HASH.findall(f"{history} {now}"), *_successors().values()}


def _read_listing(path: Path) -> Listing:
    with suppress(ValueError, KeyError, TypeError, FileNotFoundError):
        return {each["relpath"]: each["md5"] for each in read_json(path)}
    return {}


def _is_ingested(listing: Listing) -> bool:
    pairs = ({"records.parquet", "marks.json"}, {"train.parquet", "digests.json"})
    return any(pair <= listing.keys() for pair in pairs)


def _is_ingested_file(path: Path) -> bool:
    """Workers send each other single files, which no listing names."""
    with path.open("rb") as file:
        start = file.read(20)
    if start.startswith(b"PAR1"):
        with suppress(*POLARS_ERRORS), path.open("rb") as file:
            names = pl.read_parquet_schema(file)
            return "unit" in names and any(map(_INGESTED_COLUMN.fullmatch, names))
    return bool(re.match(rb'\[\n  "[a-z]+:', start)) and b'\n  "content:' in path.read_bytes()


def _digest_at(path: Path) -> str:
    return path.parent.name + path.name
