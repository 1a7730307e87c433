"""The Python state around a trace: what the traced code read of it, and what it wrote.

`observer` watches the code run, and notes its accesses in a `heap` of `places`. Those that it read
become `guards`. Those that it changed are put back, and become `writes` for each call to repeat.
A number that keeps changing is `lifted` out of the trace.
"""
