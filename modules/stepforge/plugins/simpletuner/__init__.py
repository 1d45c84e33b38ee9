"""The plugin for SimpleTuner (commit bc8e6ab)."""
