import pytest
import torch


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """These problems are small, and on a busy machine torch's threads mostly wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
