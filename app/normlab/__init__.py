"""A training-experiment service for normalization layers."""
