"""What training a model will take in memory, worked out from the headers of its files."""
