"""Each score's direction and formula: the only scorer."""
