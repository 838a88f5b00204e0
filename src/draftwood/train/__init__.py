"""Training the networks that help to draft."""
