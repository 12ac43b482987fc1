"""Run the commands of DVC and git, and look up the trainings that DVC has stored.

DVC is asked which stages are stale and where its cache is. It has no command that searches its run
cache without first running `plan`, which changes the workspace, so dvc.lock and the run cache are
read here. No other module knows their layout.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import cached_property
from hashlib import md5
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML

from dplib.files import json_bytes, read_json

_LOCK = Path("dvc.lock")


class StoredTraining(NamedTuple):
    """A run of the `train` stage: the hashes of what it depended on and of what it wrote."""

    name: str
    settings: str
    data: str
    output: str


class DvcStore:
    """The workspace's dvc.lock, and DVC's cache wherever that is."""

    def changed(self) -> set[str] | None:
        """Return the stages that would run, or None if DVC cannot tell, as during a run."""
        status = run_dvc("status", "--json") if self._locked else None
        return set(json.loads(status.stdout)) if status and not status.returncode else None

    def ran_with(self, stage: str, file: Path) -> bool:
        """Whether a stage last ran with this file as it is now."""
        hashes = {
            each["path"]: each.get("md5") for each in self._locked.get(stage, {}).get("deps", ())
        }
        return file.is_file() and hashes.get(file.as_posix()) == dvc_hash(file.read_bytes())

    def trainings(self, name: str | None = None) -> Iterator[StoredTraining]:
        """Yield the trainings in dvc.lock, and then those in the run cache."""
        wanted = f"python -m tasks train {name or ''}"
        cached = (path.read_text() for path in self.cache.glob("runs/*/*/*"))
        loaded = (YAML(typ="safe").load(text) for text in cached if wanted in text)
        for stage in (each for stages in (self._locked.values(), loaded) for each in stages):
            command, _, experiment = str(stage["cmd"]).rpartition(" ")
            if command == "python -m tasks train" and name in (None, experiment):
                files = (*stage.get("deps", ()), *stage.get("outs", ()))
                hashes = {each["path"]: each.get("md5") for each in files}
                paths = (f"plan/train/{experiment}.json", f"fingerprint/{experiment}/train.json")
                found = [hashes.get(f"out/{path}") for path in (*paths, f"train/{experiment}")]
                if all(found):  # the user may have edited the stage
                    yield StoredTraining(experiment, *map(str, found))

    def find_training(self, name: str, settings: object, data: object) -> dict[str, Path] | None:
        """Return the files of the training that DVC would reuse for these two dependencies."""
        wanted = (dvc_hash(json_bytes(settings)), dvc_hash(json_bytes(data)))
        matches = (each for each in self.trainings(name) if (each.settings, each.data) == wanted)
        return next(filter(None, (self.folder(each.output) for each in matches)), None)

    def file(self, digest: str) -> Path:
        """Return the path in the cache of the file with this hash."""
        return self.cache / "files" / "md5" / digest[:2] / digest[2:]

    def folder(self, digest: str) -> dict[str, Path] | None:
        """Return a cached folder's files by their relative names, or None if any is missing."""
        if not self.file(digest).is_file():
            return None
        files = {each["relpath"]: self.file(each["md5"]) for each in read_json(self.file(digest))}
        return files if all(path.is_file() for path in files.values()) else None

    @cached_property
    def _locked(self) -> dict[str, Any]:
        lock = YAML(typ="safe").load(_LOCK) if _LOCK.is_file() else None
        return (lock or {}).get("stages", {})

    @cached_property
    def cache(self) -> Path:
        """The folder of DVC's cache."""
        asked = run_dvc("cache", "dir") if Path(".dvc").is_dir() else None
        return Path(asked.stdout.strip() if asked and not asked.returncode else ".dvc/cache")


def run_dvc(*arguments: str) -> subprocess.CompletedProcess[str]:
    """Run a command of this environment's DVC, and capture its output."""
    quiet = os.environ | {"DVC_NO_ANALYTICS": "1"}
    command = [sys.executable, "-m", "dvc", *arguments]
    return subprocess.run(command, env=quiet, capture_output=True, text=True, check=False)


def run_git(*arguments: str) -> subprocess.CompletedProcess[str]:
    """Run a command of git, and capture its output."""
    return subprocess.run(["git", *arguments], capture_output=True, text=True, check=False)


def git_output(*arguments: str) -> str:
    """Return what a command of git prints, or nothing if it fails."""
    return "" if (done := run_git(*arguments)).returncode else done.stdout.strip()


def dvc_hash(content: bytes) -> str:
    """Hash a file's content as DVC does."""
    return md5(content, usedforsecurity=False).hexdigest()
