"""Showing each round's draft tree, and which path was accepted."""
