"""The REST interface: thin routes over the use cases and the store."""
