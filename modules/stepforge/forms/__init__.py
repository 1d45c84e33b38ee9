"""What a settings window shows, worked out without torch or widgets. The panel and OneTrainer's window both use it."""
