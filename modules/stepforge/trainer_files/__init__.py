"""Reads and edits the config files of other trainers. Nothing here imports torch."""
