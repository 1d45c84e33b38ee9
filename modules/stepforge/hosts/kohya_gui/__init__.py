"""kohya's GUI, bmaltais/kohya_ss."""
