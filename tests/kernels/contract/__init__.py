"""What every back end must do, judged by the float64 formulas.

To put a back end under contract, subclass each class and give it a `target` fixture.
"""

import pytest

_MODULES = ("batch_norm", "group_norm", "harness", "online_batch_norm", "ranks", "row_norm", "vector_norm")
pytest.register_assert_rewrite(*(f"{__name__}.{name}" for name in _MODULES))

from tests.kernels.contract.batch_norm import BatchNormContract  # noqa: E402
from tests.kernels.contract.group_norm import GroupNormContract  # noqa: E402
from tests.kernels.contract.harness import Target  # noqa: E402
from tests.kernels.contract.online_batch_norm import OnlineContract  # noqa: E402
from tests.kernels.contract.ranks import RankMergeContract  # noqa: E402
from tests.kernels.contract.row_norm import RowNormContract  # noqa: E402
from tests.kernels.contract.vector_norm import VectorNormContract  # noqa: E402

__all__ = [
    "BatchNormContract",
    "GroupNormContract",
    "OnlineContract",
    "RankMergeContract",
    "RowNormContract",
    "Target",
    "VectorNormContract",
]
