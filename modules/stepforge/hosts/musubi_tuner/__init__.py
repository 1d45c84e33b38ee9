"""kohya's musubi-tuner."""
