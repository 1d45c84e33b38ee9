"""LoRA Easy Training Scripts."""
