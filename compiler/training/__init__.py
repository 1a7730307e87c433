"""From a model to its training step. Nothing here imports torch."""
