"""The life of a run. Its database row is the truth; the broker only wakes workers up."""
