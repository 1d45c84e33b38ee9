"""Sweeps and comparisons, which run the built-in trainer several times."""

import stepforge.lab.train  # noqa: F401  # it names any missing package, before one of our imports fails on it
