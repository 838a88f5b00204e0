"""The draft networks: DFlash, DFlash2, Domino, DSpark, EAGLE-3, the MTP head and Gemma 4's assistant."""
