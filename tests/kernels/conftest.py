import gc

import pytest


@pytest.fixture(autouse=True, scope="session")
def _imports_out_of_the_garbage_collectors_way():
    """Numba and Hypothesis set off many collections, and each would walk all of PyTorch's objects."""
    gc.freeze()
