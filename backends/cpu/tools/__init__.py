"""The profiler, the tuner, and the guard pages of `cpu:check`."""
