"""The training loop and its parts. `load_checkpoint` is public under this name."""

from normlab_workers.models.weights import load_checkpoint

__all__ = ["load_checkpoint"]
