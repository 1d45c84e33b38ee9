"""What the tests that run the real OneTrainer have in common."""

# With these, it trains a tiny model on a CPU, and starts no server.
ON_A_CPU = dict(
    samples=[],
    tensorboard=False,
    offline_mode=True,
    train_device="cpu",
    train_dtype="FLOAT_32",
    resolution="64",
    aspect_ratio_bucketing=False,
    sample_after_unit="NEVER",
)
