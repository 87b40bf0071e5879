"""`python -m apex.pyprof.parse`."""
