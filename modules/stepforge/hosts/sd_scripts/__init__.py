"""kohya's sd-scripts, whose keys the trainers built on them share."""
