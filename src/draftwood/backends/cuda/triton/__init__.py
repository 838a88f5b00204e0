"""The Triton kernels: those of a forward pass in `matmul`, `attention` and `rowwise`, and those that grow trees.

A forward pass is *batch invariant*: a row's bits depend only on its own tokens. So the order of every sum follows from
the logical position and the model's shape, and never from the number of rows, the tile or the cache slot. `tl.sum`
orders by the layout that the compiler picks, so sums use `tl.dot` or `ordered_sum`. No sum uses atomics.
"""
