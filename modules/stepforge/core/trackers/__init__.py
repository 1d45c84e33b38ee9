"""The trackers that are not particular to one algorithm."""
