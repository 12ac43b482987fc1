import shutil
import tarfile

import pytest

from tests.manual import ROOT
from tests.support import stages
from tests.support.workloads import WORKLOADS


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """A folder with `release/NAME` for each workload, and `inputs/`. Only one is trained here."""
    folder = tmp_path_factory.mktemp("served")
    with tarfile.open(ROOT / "tests/workspace/stored/format-1.tar.xz") as archive:
        wanted = ("release/", "inputs/", "own_forecaster.py")
        archive.extractall(folder, [m for m in archive if m.name.startswith(wanted)], filter="data")
    trained = stages.lay_out(tmp_path_factory.mktemp("regression"), WORKLOADS["regression"])
    stages.run(trained, "train", "release")
    shutil.copytree(trained / "release/main", folder / "release/regression")
    return folder


@pytest.fixture
def here(served, monkeypatch):
    monkeypatch.chdir(served)
    monkeypatch.syspath_prepend(served)
    return served
