"""What DVC already has, and so will not make again. Nothing here changes the workspace."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import md5
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ruamel.yaml import YAML

from dplib.files import json_bytes, read_json
from dplib.params.loading import Params
from dplib.workspace.dependencies import given, training_digest, training_settings
from dplib.workspace.paths import out

if TYPE_CHECKING:
    import polars as pl

_LOCK, _CACHE = Path("dvc.lock"), Path(".dvc/cache")


@dataclass
class Stored:
    """The data and the trainings of these settings, as the next `dvc repro` will find them."""

    params: Params
    scratch: Path
    _digests: dict[str, dict[str, str]] = field(default_factory=dict)

    def run(self, name: str) -> dict[str, Any] | None:
        """The run.json of a finished training that DVC will keep, or take from its cache."""
        settings = _md5(training_settings(self.params, name))
        for stage, path in self._trainings(name):
            hashes = {each["md5"] for each in stage["deps"]}
            # The data last, since it may have to be read.
            if settings in hashes and path.is_file() and _md5(self.digest(name)) in hashes:
                return read_json(path)
        return None

    def digest(self, name: str) -> str:
        """The digest of the data that an experiment will be trained on."""
        dataset = self.params.experiments[name].dataset
        if dataset in self._validated:
            digests = read_json(out("validate", dataset) / "digests.json")
        else:
            digests, _ = self._read(dataset)
        return training_digest(self.params, name, digests)

    def training_side(self, dataset: str) -> "pl.DataFrame":
        """The records of a data set that would be trained on."""
        from dplib.workspace.sides import open_side

        folder = out("validate", dataset) if dataset in self._validated else self._read(dataset)[1]
        return open_side(folder / "train.parquet", self.params.datasets[dataset], self.scratch)

    def _read(self, dataset: str) -> tuple[dict[str, str], Path]:
        """Do what `ingest` and `validate` would, in the scratch folder."""
        from dplib.data.kinds import reader_of

        folder, settings = self.scratch / dataset, self.params.datasets[dataset]
        if dataset not in self._digests:
            folder.mkdir(exist_ok=True)
            reader, table = reader_of(settings), folder / "records.parquet"
            reader.store(settings, table)
            self._digests[dataset] = reader.store_sides(settings, table, folder)
        return self._digests[dataset], folder

    def _trainings(self, name: str) -> Iterator[tuple[dict[str, Any], Path]]:
        """Each record that DVC has of an experiment's train stage, and where its run.json is."""
        if stage := self._locked.get(f"train@{name}"):
            yield stage, out("train", name) / "run.json"
        for text in self._cached_runs:
            if f"path: {out('train', name)}\n" not in text:
                continue
            stage = YAML(typ="safe").load(text)
            folder = stage["outs"][0]
            if folder["path"] == str(out("train", name)) and _object(folder["md5"]).is_file():
                files = {each["relpath"]: each["md5"] for each in read_json(_object(folder["md5"]))}
                yield stage, _object(files["run.json"])

    @cached_property
    def _locked(self) -> dict[str, Any]:
        lock = YAML(typ="safe").load(_LOCK) if _LOCK.is_file() else None
        return (lock or {}).get("stages", {})

    @cached_property
    def _cached_runs(self) -> list[str]:
        return [path.read_text() for path in _CACHE.glob("runs/*/*/*")]

    @cached_property
    def _validated(self) -> set[str]:
        """The data sets whose files and settings are still those of out/validate."""
        checked = out("plan") / "params.json"
        before = read_json(checked)["datasets"] if checked.is_file() else {}
        stages = {
            name: [f"ingest@{name}", f"validate@{name}"]
            for name, dataset in self.params.datasets.items()
            if name in before
            if given(dataset) | {"budget": None} == before[name] | {"budget": None}
        }
        if not (stages and self._locked):
            return set()
        command = [sys.executable, "-m", "dvc", "status", "--json", *chain(*stages.values())]
        quiet = os.environ | {"DVC_NO_ANALYTICS": "1"}
        status = subprocess.run(command, env=quiet, capture_output=True, check=False)
        if status.returncode:  # as while a run holds its lock; the files can still be read
            return set()
        changed = json.loads(status.stdout).keys()
        return {name for name in stages if not changed & stages[name]}


def _md5(value: Any) -> str:
    """The hash by which DVC knows the JSON file that holds `value`."""
    return md5(json_bytes(value), usedforsecurity=False).hexdigest()


def _object(digest: str) -> Path:
    return _CACHE / "files" / "md5" / digest[:2] / digest[2:]
