"""Run the real stages in this process, without DVC, where a test needs to look inside them."""

import json
import os
import shutil
import sqlite3
from contextlib import chdir, closing
from functools import cache
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from dplib.stages.plan import planned
from dplib.training import checkpoints
from dplib.training.trainer import Trainer
from tasks.tracker import opening


def lay_out(folder, case, params=None, **data):
    """A workspace with the case's data and params, prepared up to training."""
    case.write(folder / "data" / "records.csv", **data)
    for file in case.code:
        shutil.copy(file, folder)
    (folder / "data.dvc").write_text("outs:\n- {path: data, md5: abc.dir}\n")
    return prepare(folder, params or case.params())


def prepare(folder, params):
    (folder / "params.yaml").write_text(json.dumps(params))
    run(folder, "plan")
    with chdir(folder):
        datasets = planned().datasets
    for name in datasets:
        run(folder, "ingest", "validate", name=name)
    run(folder, "fingerprint")
    return folder


def run(folder, *stages, name="main"):
    with chdir(folder):
        for stage in stages:
            named = stage not in ("plan", "fingerprint", "predict", "report", "track", "summary")
            if named and stage != "release":  # as DVC would
                shutil.rmtree(Path("out", stage, name), ignore_errors=True)
            if stage in ("report", "track"):
                provide_tracker(Path("mlflow.db"))
            import_module(f"tasks.{stage}").main(*[name] * named)


def provide_tracker(file):
    """Copy an empty database, which MLflow takes seconds to make. DVC's runs make their own."""
    if not (file.exists() or os.environ.get("MLFLOW_TRACKING_URI")):
        file.touch(mode=0o600)
        file.write_bytes(_empty_tracker())


@cache
def _empty_tracker():
    with TemporaryDirectory() as folder, opening(f"sqlite:///{folder}/mlflow.db", "mlruns"):
        return Path(folder, "mlflow.db").read_bytes()


def train_and_log(folder, log):
    """Train as a worker that saves at every step, and logs each step's noise and its charge."""
    torch.set_num_threads(1)
    checkpoints._LEAST_INTERVAL, checkpoints._MOST_OVERHEAD = 0, 1e9
    step = Trainer.step

    def logged(trainer):
        noise = torch.zeros(1, dtype=torch.float64)
        trainer.stream.child(trainer.steps_taken).child("noise").add_noise(noise, 1.0)
        with closing(sqlite3.connect(".dplib/ledger.db")) as ledger:
            [charged] = ledger.execute("SELECT count(*) FROM charges").fetchone()
        with log.open("a") as file:
            file.write(f"{trainer.steps_taken} {noise.item()} {charged}\n")
        step(trainer)

    Trainer.step = logged
    run(folder, "train")


def count_charges(folder):
    """Of a workspace's own ledger, which a training opens before it builds its model."""
    if not (path := folder / ".dplib/ledger.db").exists():
        return 0
    with closing(sqlite3.connect(path)) as ledger:
        return ledger.execute("SELECT count(*) FROM charges").fetchone()[0]


def read(folder, path):
    return json.loads((folder / path).read_text())


def contents(folder):
    """Every file under a folder, by its relative name."""
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def blank_identity(release):
    """Take the id and the time out of a release's `contents`, with the hashes that follow them."""
    statement = json.loads(release["statement.json"])
    for own in (statement["id"], statement["created"], *statement["files"].values()):
        release |= {name: text.replace(own.encode(), b"") for name, text in release.items()}
