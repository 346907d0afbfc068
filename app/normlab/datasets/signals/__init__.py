"""Signals: recordings of one or more channels, each with a label."""
