"""The search for each sweep point's best values: pure functions over its trials so far."""
