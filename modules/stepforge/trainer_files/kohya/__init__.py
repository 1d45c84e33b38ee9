"""The config files of kohya's sd-scripts, and of the trainers and GUIs that share its keys."""
