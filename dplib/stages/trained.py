"""What the train stage leaves, and how the stages after it open that and the data."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dplib.data.kinds import reader_of
from dplib.errors import InputError
from dplib.files import read_json
from dplib.own_code import changed_modules
from dplib.params.datasets import BaseDataset
from dplib.params.experiments import Experiment
from dplib.params.loading import Params
from dplib.privacy.statement import Statement
from dplib.registry import workload_from
from dplib.results.run import Receipt, RunRecord
from dplib.stages.dependencies import SHAPING_THE_MODEL, training_digest
from dplib.stages.unreadable import NOTE
from dplib.workspace.paths import cache_path, out

if TYPE_CHECKING:
    from dplib.workloads.base import Workload


FORMAT_VERSION = 1
RUN, WEIGHTS = "run.json", "model.safetensors"
HISTORY, BLOCKS = "history.safetensors", "blocks.safetensors"
THRESHOLD, INITIAL = "threshold.json", "initial.safetensors"
PARENT = "parent.json"  # in out/fingerprint/NAME: the statement of a warm start's release
KEPT = out(".kept")


def repeat_folder(repeat: int) -> Path:
    """Where a repeat lies within out/train/NAME. The first, which is released, is at the top."""
    return Path(f"repeat-{repeat + 1}" if repeat else "")


def repeat_folders(name: str) -> list[Path]:
    """The folder of each repeat of a finished training."""
    repeats = read_run(name).repeats
    return [out("train", name) / repeat_folder(repeat) for repeat in range(repeats)]


def read_run(name: str) -> RunRecord:
    """The record of a finished training: its id, mechanism, settings and provenance."""
    return parse_run(name, (out("train", name) / RUN).read_bytes())


def parse_run(name: str, content: bytes) -> RunRecord:
    """The contents of a run.json."""
    run = json.loads(content)
    if run["format_version"] > FORMAT_VERSION:
        raise InputError(f"{name} was trained by a newer dplib; upgrade dplib")
    return RunRecord.model_validate(run)


def receipt_path(name: str) -> Path:
    """Where the `release` stage says what became of a training."""
    return out("release") / f"{name}.json"


def release_settings(name: str) -> str:
    """The hash of the settings that the `release` stage depends on."""
    return sha256((out("plan", "release") / f"{name}.json").read_bytes()).hexdigest()


def read_receipt(name: str) -> Receipt:
    """What became of an experiment's training."""
    return Receipt.model_validate(read_json(receipt_path(name)))


@dataclass
class NamedExperiment:
    """One experiment of params.yaml."""

    params: Params
    name: str

    @property
    def experiment(self) -> Experiment:
        return self.params.experiments[self.name]

    @property
    def dataset(self) -> BaseDataset:
        return self.params.datasets[self.experiment.dataset]


class ExperimentContext(NamedExperiment):
    """An experiment with what the stages have written for it."""

    def splits(self) -> dict[str, Any]:
        """The validated data: `train`, `test` and any `public` records."""
        reader, folder = reader_of(self.dataset), out("validate", self.experiment.dataset)
        return {file.stem: reader.open(file, cache_path()) for file in folder.glob("*.parquet")}

    def data_digest(self) -> str:
        """The digest of the data that the model was, or is to be, trained on."""
        return str(read_json(out("fingerprint", self.name) / "train.json").split()[0])

    def present_digest(self) -> str:
        """The digest of the validated training data. A model in service may be of earlier data."""
        digests = read_json(out("validate", self.experiment.dataset) / "digests.json")
        return training_digest(self.params, self.name, digests)

    def test_digest(self) -> str:
        """The digest of the validated held-out data."""
        return str(read_json(out("validate", self.experiment.dataset) / "digests.json")["test"])

    def replaced(self) -> list[str]:
        """The ids of the paid models that are no longer wanted."""
        return [*read_json(out("fingerprint", self.name) / "train.json").split()[1:]]

    def parent(self) -> Statement | None:
        """The statement of the release from which a warm start begins."""
        file = out("fingerprint", self.name) / PARENT
        return Statement.model_validate(read_json(file)) if file.is_file() else None

    def workload(self) -> "Workload[Any]":
        """The workload as it was trained, with the column names that the same data has now."""
        run = read_run(self.name)
        was_counted = not (run.population or workload_from(run.config).spacing())
        was_public = was_counted or run.simulated_clients
        format = self.experiment.sees(self.dataset).format
        then, now = run.config["data"], format.model_dump(mode="json")
        same = all(then.get(key) == now.get(key) for key in SHAPING_THE_MODEL)
        same &= run.data_digest == self.data_digest()
        if not same or (was_public and not self.dataset.public):
            raise InputError(
                f"{self.name} was trained on other data, or another unit, than params.yaml now "
                f"names; go back to those settings, or train again: dvc repro train@{self.name}"
            )
        if self.dataset.paid_schema and json.dumps(now, ensure_ascii=False).isascii():
            # No name needs it, so one unit's text may be all that `init` guessed it from.
            now |= {"encoding": None} if "encoding" in now else {}
        check_code(self.name, run)
        code = {"code": run.code} if run.code else {}
        workload = workload_from(run.config | {"data": now} | code).with_cache(cache_path())
        workload = workload.with_spent(run.guarantee).with_choices(self.experiment, run)
        workload = workload.with_dataset(self.dataset)
        initial = out("train", self.name) / INITIAL
        return workload.with_initial_weights(initial.read_bytes() if initial.exists() else None)

    def weights(self) -> bytes:
        """The trained weights of the first repeat."""
        return (out("train", self.name) / WEIGHTS).read_bytes()


def check_code(name: str, run: RunRecord) -> None:
    """Refuse a training whose code has changed. One with no hashes goes with any code."""
    if changed := changed_modules(run.code):
        commit = f" (git's HEAD was {run.git_commit[:10]})" if run.git_commit else ""
        raise InputError(
            f"the code of {name} has been edited or removed since it was trained: "
            f"{', '.join(changed)}. The model is kept, and nothing was charged. Restore that "
            f"code{commit}; or, to pay for a new model, run `dplib retrain {name}`"
        )


def keep_training(name: str) -> None:
    """Give the files of an experiment's training second names, which DVC does not know of."""
    if (out("train", name) / RUN).is_file():
        _mirror(out("train", name), KEPT / name)


def put_back(name: str) -> None:
    """Bring back the training that was kept last, if DVC has cleared it."""
    if (KEPT / name).is_dir() and not out("train", name).exists():
        _mirror(KEPT / name, out("train", name))


@contextmanager
def keeping_training(name: str) -> Iterator[None]:
    """Around the `train` stage."""
    try:
        yield
    except BaseException:
        put_back(name)
        raise
    keep_training(name)


def _mirror(source: Path, target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    skipped = shutil.ignore_patterns(NOTE)
    shutil.copytree(source, target, ignore=skipped, copy_function=_link)


def _link(source: str, target: str) -> None:
    try:
        os.link(Path(source).resolve(), target)
    except OSError:  # a file system without hard links, or DVC's cache on another one
        shutil.copyfile(source, target)
