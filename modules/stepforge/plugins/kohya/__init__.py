"""The plugins for sd-scripts and musubi-tuner."""
