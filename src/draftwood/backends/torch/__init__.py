"""The PyTorch back end: it runs on any device, and is the readable reference for the other two."""
