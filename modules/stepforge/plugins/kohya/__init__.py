"""The adapters of sd-scripts and musubi-tuner."""
