"""The jobs of sd-scripts and musubi-tuner."""
