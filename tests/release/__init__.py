"""What each release promised: its names keep working, and what it stored still opens."""
