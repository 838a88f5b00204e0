"""The CUDA-graph back end: fixed shapes and fixed buffers, so that a forward pass can be captured as a graph.

`ops` and `tree_ops` are written in PyTorch. `triton` has batch-invariant, faster subclasses of both, which `runner`
uses if they pass `kernel_check` at load.
"""
