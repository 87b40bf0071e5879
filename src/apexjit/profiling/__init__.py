"""Turns torch's profiler traces into tables of operators, for `apex.pyprof`."""
