"""Send files between two checkouts, through DVC's cache or one of its remotes.

Prefect sees only the files' names and hashes.
"""

import shutil
from collections.abc import Iterable
from pathlib import Path

from dvc.exceptions import DvcException
from dvc.fs import localfs
from dvc.repo import Repo
from dvc_data.hashfile.build import build
from dvc_data.hashfile.db import HashFileDB
from dvc_data.hashfile.hash_info import HashInfo
from dvc_data.hashfile.transfer import transfer

from dplib.errors import InputError

Manifest = dict[str, str]  # each file's MD5, by its path from the workspace


def upload(paths: Iterable[Path], folder: Path, remote: str | None) -> Manifest:
    """Store the files at or under `paths`, which are relative to `folder`, and list them."""
    manifest = {}
    with Repo() as repo:
        for path in paths:
            for file in filter(Path.is_file, [folder / path, *(folder / path).rglob("*")]):
                staged, _, stored = build(repo.cache.local, str(file.absolute()), localfs, "md5")
                _transfer(staged, repo.cache.local, [stored.oid])
                manifest[(path / file.relative_to(folder / path)).as_posix()] = stored.oid
        if remote:
            _transfer(repo.cache.local, _remote(repo, remote), manifest.values())
    return manifest


def download(manifest: Manifest, folder: Path, remote: str | None) -> None:
    """Write the files of a manifest under `folder`."""
    with Repo() as repo:
        cache = repo.cache.local
        if remote:
            _transfer(_remote(repo, remote), cache, manifest.values())
        for path, md5 in manifest.items():
            if not cache.exists(md5):
                raise InputError(
                    f"{path} is not in this checkout's DVC cache. Give the workers one cache "
                    "(`dvc cache dir`), or name a remote in prefect.yaml"
                )
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(cache.oid_to_path(md5), folder / path)


def _remote(repo: Repo, name: str) -> HashFileDB:
    try:
        return repo.cloud.get_remote_odb(name)
    except DvcException:
        raise InputError(
            f"this checkout has no DVC remote {name!r}; add it with `dvc remote add`"
        ) from None


def _transfer(source: HashFileDB, target: HashFileDB, hashes: Iterable[str]) -> None:
    if failed := transfer(source, target, {HashInfo("md5", each) for each in hashes}).failed:
        raise ConnectionError(f"DVC could not copy {len(failed)} files")
