"""The networks of DFlash, DFlash2, Domino, DSpark and EAGLE-3."""
