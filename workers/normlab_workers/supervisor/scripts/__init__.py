"""Runs users' own scripts."""
