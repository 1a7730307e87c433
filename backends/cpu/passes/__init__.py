"""Rewrites from plan to plan that only a CPU profits from."""
