"""The CPU kernels and the reference, under the contract."""

import pytest

from normlab_kernels import cpu, reference
from normlab_kernels.cpu import plan, row_norm, tuning
from tests.kernels import contract

# Small tensors are then cut up, walked and shared between threads as the largest ones are.
AS_IF_LARGE = {"PART_ROWS": 16, "PART_VALUES": 1, "CACHED_VALUES": 0, "PARALLEL_VALUES": 1}
TARGETS = {
    "cpu": (contract.Target(cpu, examples=200), {}),
    "cpu-as-if-large": (contract.Target(cpu, examples=100), AS_IF_LARGE),
    "reference": (contract.Target(reference, examples=60), {}),
}


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    target, constants = TARGETS[request.param]
    for name, value in constants.items():
        monkeypatch.setattr(tuning, name, value)
    plan._plan.cache_clear()
    row_norm._plan.cache_clear()
    yield target
    plan._plan.cache_clear()
    row_norm._plan.cache_clear()


class TestBatchNorm(contract.BatchNormContract):
    pass


class TestOnlineBatchNorm(contract.OnlineContract):
    pass


class TestVectorNorm(contract.VectorNormContract):
    pass


class TestRankMerge(contract.RankMergeContract):
    pass


class TestRowNorm(contract.RowNormContract):
    pass
