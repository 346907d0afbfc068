"""The child process that a supervisor sends its jobs to."""
