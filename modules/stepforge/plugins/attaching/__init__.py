"""What all plugins share: finding and patching a trainer's seams, and checking that they hold."""
