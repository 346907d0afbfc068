"""`normlab.diagnose` on models that were trained in plain PyTorch loops, with `update_bn` beside it."""
