"""SimpleTuner's config files."""
