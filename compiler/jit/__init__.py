"""Python functions of tensors, traced and compiled on demand. Nothing here imports torch."""
