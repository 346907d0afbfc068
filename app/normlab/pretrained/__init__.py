"""Pretrained models on their way into a service: downloading, tracing and checking them."""
