"""From a prepared dataset to batches on the device."""
