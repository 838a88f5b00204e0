"""RoPE's base frequencies as PyTorch computes them. This file runs in a child process: see core/first_use.py."""


def rope_frequencies(theta: float, head_dim: int) -> list[float] | None:
    try:
        import torch
    except ImportError:
        return None
    return (1.0 / theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)).tolist()
