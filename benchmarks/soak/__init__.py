"""Every kind of work under random faults."""
