"""The shapes that travel between the service, its workers and its clients."""
