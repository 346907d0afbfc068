"""What the service does, whoever asks: its use cases, over the store and the queue."""
