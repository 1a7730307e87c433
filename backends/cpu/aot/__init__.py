"""Code ahead of time: a shared library for a `.pbk` file, or a library for C."""
