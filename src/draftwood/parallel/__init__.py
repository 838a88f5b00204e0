"""Tensor parallelism. Rank 0 schedules, drafts and samples, and every rank runs its shard of each pass.

Tensors travel by `torch.distributed`. Commands travel over a socket between rank 0 and each worker, because a socket
can stay idle for ever, and its end tells at once that the other side has died, even while a collective is stuck.
"""
