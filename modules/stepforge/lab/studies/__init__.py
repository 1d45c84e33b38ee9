"""Sweeps and comparisons, which run the built-in trainer or the user's own several times."""
