import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    """Threads only slow tensors this small, badly so on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def _large_inputs_stay_fast(monkeypatch):
    """A model can make such values out of small ones, and no unit is then measured alone."""
    monkeypatch.setattr("dplib.privacy.clipping.clipper.has_large_values", lambda batch: False)
