"""From a model's outputs to rows of predictions and their scores. Nothing here needs torch."""
