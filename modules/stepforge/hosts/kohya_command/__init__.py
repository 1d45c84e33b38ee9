"""A command line of sd-scripts or musubi-tuner."""
