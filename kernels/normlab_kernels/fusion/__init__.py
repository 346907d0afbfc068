"""Runs norm + ReLU and norm + add + ReLU as one kernel, in a model that spells them out as separate steps.

| File | Role |
| --- | --- |
| patterns | Finds those steps in a method's syntax tree, and routes them through `calls` |
| calls | Puts a norm off until its ReLU, or runs each step as written if that has become unsafe |
| classes | Gives a module a subclass with the rewritten methods, and takes it away again |
| report | Says what is fused and what is not |

No layer is changed or removed, so whatever reads or replaces a model's layers finds them as they were.
"""

from normlab_kernels.fusion.classes import fuse, unfuse
from normlab_kernels.fusion.report import fusion_report, lines_by_reason

__all__ = ["fuse", "fusion_report", "lines_by_reason", "unfuse"]
