"""Triton device code and its launch shapes. Modules are named as in `apexjit.ops`."""
