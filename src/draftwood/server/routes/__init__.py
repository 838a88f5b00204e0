"""A file for each API: its body, which translates itself into an `InferenceRequest`, and its response's builder."""
