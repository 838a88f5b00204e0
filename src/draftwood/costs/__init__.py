"""Cost tables, and their correction by live timings."""
