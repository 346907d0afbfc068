"""What a release promised: its documented examples keep working, and what it stored still opens."""
