"""Takes samples from the loaders of a user, and works out how to call and score their model."""
