"""The benchmark of models without running statistics: residual blocks of several kinds, and their faults."""
