"""Small networks on digits, with the norm given in each way that a spec allows."""

from normlab.spec import apply_patch

HIDDEN = {"type": "linear", "features": 32}
MLP = ["flatten", HIDDEN, "norm", "relu", HIDDEN, "norm", "relu", "linear"]
CONV = {"type": "conv", "channels": 8}
# Every fusion: norm with ReLU and pool, with a residual, and with ReLU alone.
FUSED = [
    *(CONV, "norm", "relu", "max_pool"),
    {"type": "residual", "layers": [CONV | {"channels": 12}, "norm"]},
    *("relu", "flatten", {"type": "dropout", "p": 0.1}, HIDDEN, "norm", "relu", "linear"),
]


def document(patch=None, layers=MLP):
    base = {"dataset": "digits-plain", "network": {"layers": layers}, "training": {"steps": 150}}
    return apply_patch(base, patch or {})
