"""Drafting across tokenizers: a small language model predicts the text, which is then cut into the target's tokens."""
