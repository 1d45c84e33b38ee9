"""What attaching to any trainer takes: the switch, the seams, and the checks of both."""
