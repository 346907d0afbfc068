"""The service beside MLflow and beside a script: start-up, memory, queries and the cost of a run."""
