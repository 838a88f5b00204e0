"""Tool-call formats, here called dialects, and how to tell which one a chat template uses.

A dialect is what vLLM selects with `--tool-call-parser`, together with a grammar for the same calls.
"""
