"""SimpleTuner's jobs."""
