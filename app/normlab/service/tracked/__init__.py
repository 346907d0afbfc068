"""Runs that users train themselves, and report on over REST."""
