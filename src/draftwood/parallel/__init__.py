"""Tensor parallelism. Rank 0 schedules, drafts and samples, and every rank runs its shard of each pass.

Tensors travel by `torch.distributed`. Commands travel over a socket between rank 0 and each worker, because a socket
can stay idle without timing out, and it closes as soon as the other side dies, even while a collective is stuck.
"""
