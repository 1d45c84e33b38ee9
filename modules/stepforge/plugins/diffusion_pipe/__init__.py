"""The plugin for diffusion-pipe."""
