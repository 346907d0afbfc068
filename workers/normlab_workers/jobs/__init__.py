"""One file for each kind of job, from its command to its outcome."""
