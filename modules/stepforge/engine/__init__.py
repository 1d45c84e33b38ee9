"""Runs rules on real parameters: planning, placement and compiling."""
