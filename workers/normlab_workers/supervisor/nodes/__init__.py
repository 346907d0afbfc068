"""A worker's part in a run that spans several."""
