"""Training drafters, and the scorer of the `taps` method."""
