"""The life of a job: a run or a prediction. The database holds its state; the broker only wakes workers."""
