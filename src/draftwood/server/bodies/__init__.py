"""What the bodies of the routes share."""
