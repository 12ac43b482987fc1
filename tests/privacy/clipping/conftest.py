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
