"""Growing whole draft trees on a GPU. These modules import PyTorch."""
