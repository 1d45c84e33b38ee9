"""Sweeps and comparisons, which run the built-in trainer several times."""
