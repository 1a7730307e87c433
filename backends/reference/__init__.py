"""The `reference` backend: each primitive in plain numpy, with no optimisation to get wrong."""

from pullback.backends.reference.interpreter import ReferenceBackend

__all__ = ["ReferenceBackend"]
