"""A kernel as a small graph of operations, and as the sweeps over memory that compute it."""
