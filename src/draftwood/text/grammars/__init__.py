"""Constrained decoding through llguidance: JSON Schemas, compiling grammars, and following them token by token."""
