"""Measurements of a network's normalization layers. None changes a weight, a buffer or a random state."""

from normlab_workers.training.probes.divergence import examine_divergence
from normlab_workers.training.probes.examination import Examination, examine
from normlab_workers.training.probes.sampling import Samples

__all__ = ["Examination", "Samples", "examine", "examine_divergence"]
