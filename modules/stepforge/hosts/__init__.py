"""stepforge inside other trainers."""
