"""Types and rules that every other layer shares. Nothing here knows about models or text."""
