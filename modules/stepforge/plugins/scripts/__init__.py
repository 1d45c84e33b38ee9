"""`stepforge run`, and the ways into transformers' Trainer, Lightning and diffusers' scripts."""
