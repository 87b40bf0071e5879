"""`python -m apex.pyprof.prof`."""
