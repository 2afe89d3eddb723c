import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread():
    """torch's threads spin while they wait, which on busy cores takes longer than the work."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
