"""The CUDA-graph back end: fixed shapes and fixed buffers, so that a forward pass can be captured as a graph."""
