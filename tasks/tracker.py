"""Open MLflow: the tracker in MLFLOW_TRACKING_URI, or the workspace's own mlflow.db.

MLflow makes its SQLite file in many steps, and cannot take up again after a kill. So the file is
made here under another name, and moved into place whole.
"""

import glob
import json
import logging
import os
import re
import shlex
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit
from uuid import uuid4

from filelock import FileLock

from dplib.errors import InputError
from dplib.workspace.paths import home

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run


EXPERIMENT = "dplib"

NAME_TAG = "experiment"
_VIEW = "privacy"
_VIEW_TAG = f"mlflow.sharedViewState.{_VIEW}"
_PATHS = {  # the columns in which MLflow keeps absolute paths
    "experiments": ["artifact_location"],
    "runs": ["artifact_uri"],
    "model_versions": ["source", "storage_location"],
}
_SQLITE = "sqlite:///"
# All that a database may hold before its first run.
_BOOKKEEPING = ("alembic_version", "workspaces", "experiments", "experiment_tags")


@dataclass(frozen=True)
class Tracker:
    """A client, and the MLflow experiment that holds all of dplib's runs."""

    client: "MlflowClient"
    experiment_id: str

    def run_of_training(self, training_id: str, name: str, began: float) -> "Run":
        """Created the first time. Experiments that share a training each have a run of it."""
        for run in self.tagged("training_id", training_id):
            # The runs of an earlier dplib lack the tag. With it, a user may rename the run.
            if run.data.tags.get(NAME_TAG, run.info.run_name) == name:
                if NAME_TAG not in run.data.tags:
                    self.client.set_tag(run.info.run_id, NAME_TAG, name)
                return run
        return self._create(name, began, {"training_id": training_id, NAME_TAG: name})

    def run_of_study(self, study: str, began: float) -> "Run":
        """The parent of its arms, which is created the first time."""
        found = self.tagged("parent_of_study", study)
        return found[0] if found else self._create(study, began, {"parent_of_study": study})

    def run_of_trial(self, parent: str, number: int, name: str, began: float) -> "Run":
        """A child of a training's run, for one trial of its search. It is created once."""
        trial = f"{parent}.{number}"
        found = self.tagged("trial", trial)
        tags = {"trial": trial, "mlflow.parentRunId": parent}
        return found[0] if found else self._create(name, began, tags)

    def set_view(self, metrics: Iterable[str]) -> None:
        """Have `runs_page` show epsilon and these. By itself, MLflow's table shows no metric."""
        columns = [*(f"metrics.`{each}`" for each in ("epsilon", *metrics)), "tags.`unit`"]
        # In any order but that of time, the arms of a study are not folded away under it.
        view = {"selectedColumns": [*columns, "tags.`study`"], "orderByKey": columns[0]}
        self.client.set_experiment_tag(self.experiment_id, _VIEW_TAG, json.dumps(view))

    def tagged(self, tag: str, value: str) -> list["Run"]:
        """Oldest first. A filter has no way to escape a quote, so wildcards stand for the odd."""
        pattern = re.sub(r"[^A-Za-z0-9.-]", "_", value)
        found = self.client.search_runs([self.experiment_id], f"tags.{tag} LIKE '{pattern}'")
        return [run for run in found[::-1] if run.data.tags[tag] == value]

    def _create(self, name: str, began: float, tags: dict[str, str]) -> "Run":
        return self.client.create_run(self.experiment_id, int(began * 1000), tags, name)


def tracking_uri() -> str:
    """Where the runs are recorded. It may hold a password."""
    return os.environ.get("MLFLOW_TRACKING_URI") or _own_uri()


def ui_address() -> str:
    """Where a browser finds MLflow's pages."""
    if address := os.environ.get("DPLIB_MLFLOW_UI"):
        return address.rstrip("/")
    uri = urlsplit(tracking_uri())
    if uri.scheme not in ("http", "https"):
        return "http://127.0.0.1:5000"  # the default of `mlflow ui`
    return f"{uri.scheme}://{uri.netloc.rpartition('@')[2]}{uri.path.rstrip('/')}"


def runs_page(experiment_id: str) -> str:
    """After `ui_address`. Without its query, MLflow opens a page about tracing chatbots."""
    query = f"workflowType=machine_learning&viewStateShareKey={_VIEW}"
    return f"/#/experiments/{experiment_id}/runs?{query}"


@contextmanager
def open_tracker() -> Iterator[Tracker]:
    """The tracker, with the workspace's other processes held off."""
    # The defaults wait for many minutes.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    from mlflow import MlflowClient

    logging.getLogger("mlflow").setLevel(logging.WARNING)
    logging.getLogger("alembic").setLevel(logging.WARNING)
    # Processes that create the database at once crash, and could each create the same run.
    with FileLock(home() / "mlflow.db.lock"), _naming_a_bad_password():
        with opening(tracking_uri(), str(home() / "mlruns")):
            client = MlflowClient(tracking_uri())
            experiment = client.get_experiment_by_name(EXPERIMENT)
        artifacts = (home() / "mlruns").as_uri() if tracking_uri().startswith("sqlite:") else None
        if artifacts:
            (home() / "mlruns").mkdir(mode=0o700, exist_ok=True)
        if not experiment:
            create_once(lambda: client.create_experiment(EXPERIMENT, artifacts))
            experiment = client.get_experiment_by_name(EXPERIMENT)
        assert experiment
        if experiment.lifecycle_stage == "deleted":  # which keeps its name from being used again
            client.restore_experiment(experiment.experiment_id)
        was = experiment.artifact_location
        if tracking_uri() == _own_uri() and was != artifacts and was.startswith("file:"):
            _follow_move(was, str(artifacts))
        tracker = Tracker(client, experiment.experiment_id)
        if _VIEW_TAG not in experiment.tags:
            tracker.set_view(metrics=())
        yield tracker


def create_once(create: Callable[[], object]) -> None:
    """Create something that another host, or an earlier run, may have created already."""
    from mlflow.exceptions import MlflowException

    try:
        create()
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise


@contextmanager
def _naming_a_bad_password() -> Iterator[None]:
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        if error.get_http_status_code() != HTTPStatus.UNAUTHORIZED:
            raise
        raise InputError(
            "the MLflow server in MLFLOW_TRACKING_URI got no password, or a wrong one; set "
            "MLFLOW_TRACKING_USERNAME to dplib, and MLFLOW_TRACKING_PASSWORD to the password in "
            ".dplib/password, in the server's folder"
        ) from None


def _own_uri() -> str:
    return f"sqlite:///{home() / 'mlflow.db'}"


def _follow_move(old: str, new: str) -> None:
    """Or old runs would list no artifacts, and new ones would recreate the old folder."""
    with closing(sqlite3.connect(home() / "mlflow.db", timeout=60)) as database, database:
        for table, columns in _PATHS.items():
            for column in columns:
                database.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                    {"old": old, "new": new},
                )


def _sqlite_file(uri: str) -> Path | None:
    """The file that a plain SQLite URI names."""
    path = uri.removeprefix(_SQLITE)
    is_file = path not in (uri, "", ":memory:") and "?" not in path
    return Path(path).resolve() if is_file else None


@contextmanager
def opening(uri: str, artifacts: str) -> Iterator[None]:
    """For MLflow to open its store in. A file is first made whole, unless it may hold runs."""
    from alembic.util import CommandError
    from mlflow.exceptions import MlflowException
    from sqlalchemy.exc import SQLAlchemyError

    if not (file := _sqlite_file(uri)):
        yield
        return
    try:
        with FileLock(f"{file}.new.lock"):
            if not file.exists() or _is_half_made(file):
                _create(file, artifacts)
        yield
    except (sqlite3.Error, SQLAlchemyError, CommandError, MlflowException) as error:
        cause = getattr(error, "orig", error)
        reason = str(cause).partition("\n")[0].partition(". ")[0]
        raise InputError(f"MLflow cannot open {file} ({reason}). {_remedy(file, reason)}") from None


def _remedy(file: Path, reason: str) -> str:
    if not file.is_file():
        return "Check that its folder can be written to, and that the disk has room"
    if "locked" in reason:
        return "Close the program that holds it, and try again"
    name = shlex.quote(str(file))
    return (
        "It may hold runs, so it stays. If an older MLflow made it, copy it, and run "
        f"`mlflow db upgrade {_SQLITE}{name}`. Otherwise put a backup in its place, or run "
        f"`mv {name} {name}.broken`; then `python -m tasks track` records the current results"
    )


def _is_half_made(file: Path) -> bool:
    """Whether its schema is not MLflow's latest, and it surely holds no run or model."""
    from mlflow.store.db.utils import _get_latest_schema_revision

    with closing(sqlite3.connect(file, timeout=60)) as database:
        listed = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        tables = [name for (name,) in listed.fetchall()]
        # Every table, since a migration moves rows through copies like _alembic_tmp_runs.
        for table in sorted(tables, key=lambda name: name != "runs"):
            is_content = table.removeprefix("_alembic_tmp_") not in _BOOKKEEPING
            quoted = table.replace('"', '""')
            if is_content and database.execute(f'SELECT 1 FROM "{quoted}" LIMIT 1').fetchall():
                return False
        if "alembic_version" not in tables:
            return True
        versions = database.execute("SELECT version_num FROM alembic_version").fetchall()
    return versions != [(_get_latest_schema_revision(),)]


def _create(file: Path, artifacts: str) -> None:
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    for abandoned in file.parent.glob(f"{glob.escape(file.name)}.*.partial*"):
        abandoned.unlink()
    # A new name each time, since MLflow keeps its connections by name.
    partial = file.with_name(f"{file.name}.{uuid4().hex[:8]}.partial")
    partial.touch(mode=0o600)
    try:
        SqlAlchemyStore(f"{_SQLITE}{partial}", artifacts).engine.dispose()
        for journal in ("-journal", "-wal", "-shm"):  # or SQLite would apply the old file's
            Path(f"{file}{journal}").unlink(missing_ok=True)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
