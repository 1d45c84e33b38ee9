"""Runs update rules on real parameters: planning, placement of state, compiling and execution."""
