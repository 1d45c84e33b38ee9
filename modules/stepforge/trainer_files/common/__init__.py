"""What the trainers' readers and writers share."""
