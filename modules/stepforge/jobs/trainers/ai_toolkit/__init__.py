"""ai-toolkit's jobs."""
