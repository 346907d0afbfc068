"""The worker: a supervisor that claims jobs, and the processes that do them."""
