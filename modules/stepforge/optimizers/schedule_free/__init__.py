"""The schedule-free optimizers."""
