"""Runs of users' own scripts."""
