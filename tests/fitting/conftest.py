import pytest

from dplib.privacy.stream import SecretStream


@pytest.fixture
def fixed_key(monkeypatch):
    """Trainings then repeat each other's weights, which must not tie them to later tests."""
    monkeypatch.setattr("dplib.training.trainer.SecretStream", lambda: SecretStream(b"fixed"))
    monkeypatch.setattr("dplib.release.lineage._BY_VALUE", {})
