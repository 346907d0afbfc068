"""The worker: a supervisor that claims runs, and the process that trains them."""
