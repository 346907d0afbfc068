"""Image files: where their labels come from, and how they become pixels of one size."""
