"""Apex's optional packages. Each is imported by its own name."""
