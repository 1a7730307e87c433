"""Transforms of programs: derivatives, batching and per-example gradients."""
