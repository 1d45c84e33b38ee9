"""The code that runs inside a trainer: attaching to it, and each trainer's plugin."""
