"""The intermediate form of a kernel: a graph of operations, and the sweeps over memory that compute it."""
