"""Tools that run optimizers to try them out: the built-in trainer, sweeps, the benchmark and the doctor."""
