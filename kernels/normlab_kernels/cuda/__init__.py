"""The CUDA back end: C++ kernels that NVRTC compiles at first use."""

from normlab_kernels.cuda.backend import backend_for
from normlab_kernels.cuda.verify import SelfCheck, self_check

__all__ = ["SelfCheck", "backend_for", "self_check"]
