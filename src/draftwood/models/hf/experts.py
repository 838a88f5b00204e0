"""The forward pass of transformers' experts interface, on packed weights."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def has_experts_interface(module: Any) -> bool:
    return all(hasattr(module, flag) for flag in ("has_gate", "has_bias", "is_transposed", "down_proj"))


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """[rows, hidden] to the same, given [rows, top_k] experts and weights. Each used expert is read once."""
    choices = top_k_index.numpy().ravel()
    order = np.argsort(choices, kind="stable")
    order = order[choices[order] < len(module.down_proj)]  # a higher id stands for no expert
    used, counts = (each.tolist() for each in np.unique(choices[order], return_counts=True))
    places, experts = torch.from_numpy(order), torch.from_numpy(choices[order])

    def project(name: str, rows: Tensor) -> Tensor:
        matrices = getattr(module, name).packed.matrices
        output = torch.cat([matrices[each].multiply(run) for each, run in zip(used, rows.split(counts), strict=True)])
        return output.add_(getattr(module, f"{name}_bias")[experts]) if module.has_bias else output

    outputs = hidden_states.new_zeros(len(choices), hidden_states.shape[1])
    if used:
        rows = hidden_states[places // top_k_index.shape[1]]
        if module.has_gate:
            rows = module._apply_gate(project("gate_up_proj", rows))
        else:
            rows = module.act_fn(project("up_proj", rows))
        rows = project("down_proj", rows)
        if getattr(module, "has_post_expert_norm", False):
            rows = module._apply_post_expert_norm(rows, experts)
        outputs[places] = rows
    return (outputs.view(*top_k_index.shape, -1) * top_k_weights[..., None]).sum(1)
