"""Measurements of any module's normalization layers. None changes a weight, a buffer or a random state."""
