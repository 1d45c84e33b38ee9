"""The user's job, read from a trainer's config and the headers of its model. It loads without torch."""
