"""Models that transformers runs for us: any architecture that our own decoder does not know."""
