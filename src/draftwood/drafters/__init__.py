"""Sources of guesses, one file each."""
