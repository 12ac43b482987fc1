"""mlflow.db after a first start that was cut short, and one that cannot be opened."""

import multiprocessing
import os
import shutil
import signal
import sqlite3
from contextlib import chdir, closing
from pathlib import Path

import pytest
from mlflow import MlflowClient
from sqlalchemy import Engine, event

from dplib.errors import InputError
from tasks.tracker import open_tracker


def record(folder):
    """Find or make one run, and count them all."""
    with chdir(folder), open_tracker() as tracker:
        tracker.run_of_training("id", "main", began=1.0)
        return len(tracker.client.search_runs([tracker.experiment_id]))


def interrupt(start, how):
    """Signal a process once a migration has made an index that a second try would make again."""

    def child():
        signal.signal(signal.SIGINT, signal.default_int_handler)

        @event.listens_for(Engine, "after_cursor_execute")
        def at_the_index(connection, cursor, statement, *rest):
            if "CREATE INDEX index_params_run_uuid" in statement:
                cursor.connection.commit()
                os.kill(os.getpid(), how)

        start()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == (1 if how == signal.SIGINT else -how)


def change(file, *statements):
    with closing(sqlite3.connect(file)) as database, database:
        for statement in statements:
            database.execute(statement)


@pytest.fixture(scope="module")
def with_a_run(tmp_path_factory):
    record(folder := tmp_path_factory.mktemp("whole"))
    return folder / "mlflow.db"


def test_an_interrupted_first_start_leaves_no_database_and_the_next_one_works(tmp_path):
    for how in (signal.SIGINT, signal.SIGKILL):
        interrupt(lambda: record(tmp_path), how)
        assert not (tmp_path / "mlflow.db").exists()
    assert record(tmp_path) == 1
    assert not [*tmp_path.glob("*.partial*")]


def test_a_database_that_mlflow_left_half_made_is_mended(tmp_path):
    interrupt(lambda: MlflowClient(f"sqlite:///{tmp_path}/mlflow.db"), signal.SIGKILL)
    shutil.copy(tmp_path / "mlflow.db", tmp_path / "alone.db")
    with pytest.raises(Exception, match="index_params_run_uuid already exists"):
        MlflowClient(f"sqlite:///{tmp_path}/alone.db")
    assert record(tmp_path) == 1


def test_a_whole_database_with_no_run_yet_is_kept(with_a_run, tmp_path):
    file = Path(shutil.copy(with_a_run, tmp_path))
    change(file, "DELETE FROM runs", "DELETE FROM tags", "UPDATE experiments SET name = name || 2")
    record(tmp_path)
    assert MlflowClient(f"sqlite:///{file}").get_experiment_by_name("dplib2")


OLDER = "UPDATE alembic_version SET version_num = 'bd07f7e963c5'"
DAMAGE = {
    "older": lambda file: change(file, OLDER),
    "amid-an-upgrade": lambda file: change(
        file, OLDER, "DELETE FROM tags", "ALTER TABLE runs RENAME TO _alembic_tmp_runs"
    ),
    "cut-short": lambda file: os.truncate(file, 50_000),
    "no-database": lambda file: file.write_text("not a database" * 100),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_database_that_may_hold_runs_stays_and_the_remedy_is_named(with_a_run, tmp_path, damage):
    file = Path(shutil.copy(with_a_run, tmp_path))
    DAMAGE[damage](file)
    before = file.read_bytes()
    with pytest.raises(InputError, match=r"may hold runs.*mv .*mlflow\.db\.broken") as refusal:
        record(tmp_path)
    assert "\n" not in str(refusal.value)
    if damage == "amid-an-upgrade":  # which MLflow tries to finish
        with closing(sqlite3.connect(file)) as database:
            assert database.execute("SELECT name FROM _alembic_tmp_runs").fetchall() == [("main",)]
    else:
        assert file.read_bytes() == before
