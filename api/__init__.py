"""pullback: a compiler for backward passes."""
