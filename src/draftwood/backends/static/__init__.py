"""The back end for GPUs: fixed shapes and fixed buffers, so that a pass can be captured as a CUDA graph."""
