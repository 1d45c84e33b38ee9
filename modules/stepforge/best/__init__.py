"""keep_best: scores an average of the weights on held-out images, and saves each new best."""
