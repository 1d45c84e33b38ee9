"""diffusion-pipe."""
