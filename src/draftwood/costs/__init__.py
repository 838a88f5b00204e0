"""Cost tables: what passes cost on this machine, as measured, stored and corrected while running."""
