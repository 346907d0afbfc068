"""The CPU kernels and the reference, under the contract."""

import pytest

from normlab_kernels import cpu, reference
from normlab_kernels.cpu import batch_norm, plan, row_norm, tuning
from tests.kernels import contract

# Small tensors are then cut up, walked, stored and shared between threads as the largest ones are.
AS_IF_LARGE = {
    "PART_ROWS": 16,
    "PART_VALUES": 1,
    "CACHED_VALUES": 0,
    "PARALLEL_VALUES": 1,
    "STREAMED_RESULT_VALUES": 0,
    "HUGE_PAGE_BYTES": 0,
}
TARGETS = {
    "cpu": (contract.Target(cpu, examples=120), {}),
    "cpu-as-if-large": (contract.Target(cpu, examples=50), AS_IF_LARGE),
    "reference": (contract.Target(reference, examples=30), {}),
}


def forget_plans():
    for planner in (plan.plan_for, batch_norm._forward, batch_norm._backward, row_norm._plan, plan._launch):
        planner.cache_clear()


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    target, constants = TARGETS[request.param]
    for name, value in constants.items():
        monkeypatch.setattr(tuning, name, value)
    forget_plans()
    yield target
    forget_plans()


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


class TestGroupNorm(contract.GroupNormContract):
    pass
