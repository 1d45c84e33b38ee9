"""What runs inside ai-toolkit."""
