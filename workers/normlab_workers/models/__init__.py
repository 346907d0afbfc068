"""From a spec or from stored weights to a module, and from a module to files."""
