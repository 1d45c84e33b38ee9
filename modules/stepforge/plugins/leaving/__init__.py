"""The way back from stepforge to a trainer's own optimizer: `stepforge convert`, and the guard that names it."""
