"""Data-parallel training: one process for each rank, on one worker or several."""
