"""OneTrainer's config files."""
