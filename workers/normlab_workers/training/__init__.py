"""The training process, and the way back from a checkpoint to a trainable module."""

from normlab_workers.training.checkpoints.weights import load_checkpoint

__all__ = ["load_checkpoint"]
