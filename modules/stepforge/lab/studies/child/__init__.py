"""This folder is on the PYTHONPATH of a trainer that a sweep starts, so it holds nothing but `sitecustomize`."""
