"""The decoding loop. It deals in token ids, never text."""
