"""Trains a small language model through `apex`, as any script would."""
