"""The networks of DFlash, Domino, DSpark and EAGLE-3."""
