"""Checkpoints and the networks built from them."""
