import pytest
import torch

from benchmarks.diagnosis.runs import Lab


@pytest.fixture(autouse=True)
def _one_thread():
    """These networks are too small to gain from more."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("lab"))
