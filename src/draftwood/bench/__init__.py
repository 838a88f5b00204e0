"""Comparing methods fairly."""
