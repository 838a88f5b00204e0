"""Showing what each round guessed, and what came of it."""
