import shutil

import pytest

from tests.support import stages
from tests.support.workloads import WORKLOADS


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    folder = stages.lay_out(tmp_path_factory.mktemp("trained"), WORKLOADS["diffusion"])
    stages.run(folder, "train", "release")
    return folder


@pytest.fixture
def release(trained, tmp_path):
    """A release alone, with no workspace around it."""
    return shutil.copytree(trained / "release/main", tmp_path / "release")
