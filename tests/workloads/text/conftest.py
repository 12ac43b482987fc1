from functools import cache

import pytest

from tests.workloads.text.models import ENCODERS, save_encoder, save_model


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a tiny model of an architecture."""

    @cache
    def folder(architecture, seed=0):
        save = save_encoder if architecture in ENCODERS else save_model
        return save(tmp_path_factory.mktemp(architecture), architecture, seed)

    return folder
