"""Other trainers. Each one's `file` module reads and edits its configs, and imports no torch."""
