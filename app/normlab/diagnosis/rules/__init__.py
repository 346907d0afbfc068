"""From measurements to causes: pure functions, one file for each group of causes."""
