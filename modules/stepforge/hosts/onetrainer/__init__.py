"""OneTrainer: its configs, and the plugin."""
