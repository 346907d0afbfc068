"""The CPU kernels and the reference, under the contract."""

import pytest

from normlab_kernels import cpu, reference
from tests.kernels import contract


@pytest.fixture(params=[cpu, reference], ids=lambda backend: backend.name)
def target(request):
    return contract.Target(request.param, examples=200 if request.param is cpu else 60)


class TestBatchNorm(contract.BatchNormContract):
    pass


class TestOnlineBatchNorm(contract.OnlineContract):
    pass


class TestVectorNorm(contract.VectorNormContract):
    pass


class TestRankMerge(contract.RankMergeContract):
    pass
