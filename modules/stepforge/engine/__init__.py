"""Runs rules on real parameters: batching, placement and compiling."""
