"""What runs inside a trainer: attaching to it, and each trainer's adapter."""
