"""Loading, wiring and text: everything between users and the engine."""
