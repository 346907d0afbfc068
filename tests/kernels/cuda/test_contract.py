"""The CUDA kernels under the same contract as the CPU's: emulated with each kind of plan, and on a GPU."""

import pytest
import torch

from normlab_kernels.cuda import backend_for
from tests.kernels import contract
from tests.kernels.cuda.markers import needs_gpu
from tests.kernels.cuda.plans import emulated

LONG = [pytest.mark.emulated, pytest.mark.slow]


@pytest.fixture(
    params=[
        pytest.param(("h100", 20), marks=pytest.mark.emulated, id="emulated"),
        *(pytest.param((plan, 40), marks=LONG, id=f"emulated-{plan}") for plan in ("cramped", "streaming")),
        pytest.param((None, 100), marks=[pytest.mark.gpu, needs_gpu], id="gpu"),
    ]
)
def target(request):
    plan, examples = request.param
    if plan is None:
        return contract.Target(backend_for(torch.device("cuda")), "cuda", examples)
    return contract.Target(emulated(plan), examples=examples)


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
