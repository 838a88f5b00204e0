"""Sources of draft tokens, one file each, and what those that are networks share."""
