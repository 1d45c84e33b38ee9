"""The OneTrainer plugin."""
