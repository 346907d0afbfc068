"""Puts a remedy in words: as a change to a spec, or to the code of a user."""
