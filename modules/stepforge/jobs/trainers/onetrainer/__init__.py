"""OneTrainer's jobs."""
