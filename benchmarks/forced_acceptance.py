"""Making a random model accept as many draft tokens as a paper reports. The text then means nothing."""

import torch
from torch import Tensor

from draftwood.backends.cuda.layout import AttentionMetadata
from draftwood.backends.cuda.tree_ops import TreeOps

MTP_TREE = "eagle:total_token=16,depth=3,top_k=4"  # 16 rows in four levels
# Tokens per round for Qwen3-4B at temperature 0, as means over each source's tasks.
PUBLISHED = {
    ("domino", "chain"): 7.11,  # these four are from DARTree, arXiv 2608.13524
    ("domino", "dartree"): 9.81,
    ("dflash", "chain"): 5.97,
    ("dflash", "ddtree:budget=64"): 7.78,
    ("domino", "dominotree"): 7.98,  # these two are from DominoTree, arXiv 2607.08642
    ("dflash", "caddtree"): 7.03,
    ("dflash", "taps"): 7.41,  # TAPS, arXiv 2606.00487: GSM8K, HumanEval and MT-Bench
    ("eagle3", "eagle"): 7.02,  # the rerun in the UBTree paper
    ("eagle3", "cast"): 7.02,  # these two have no figure of their own, and take `eagle`'s and `dartree`'s
    ("domino", "auto"): 9.81,
    ("mtp", MTP_TREE): 4.0,  # these three are a round number near what is reported for a 27B hybrid
    ("mtp", "chain:depth=4"): 4.0,
    ("mtp", "auto"): 4.0,
}


class ForcedTreeOps:
    """For one request. Before acceptance, it overwrites the target's tokens along the best path that is deep enough.

    What a shallow tree cannot give is made up for in later rounds. The few kernels that this takes are timed too.
    """

    def __init__(self, ops: TreeOps, device: torch.device) -> None:
        self._ops, self._state = ops, torch.zeros(2, device=device)  # draft tokens to accept per round, and those owed

    def __getattr__(self, name: str):
        return getattr(self._ops, name)

    def force(self, tokens_per_round: float) -> None:
        self._state.copy_(torch.tensor([tokens_per_round - 1, 0]))

    def accept(self, metadata: AttentionMetadata, chosen: Tensor, spare_slot: int) -> Tensor:
        rows, (wanted, owed) = metadata.rows, self._state.split(1)
        nodes = min(rows.parents.shape[1], len(chosen))
        depths = (metadata.positions - rows.committed).clamp(min=0)  # a padding row has position 0
        depth = owed.add_(wanted).long().minimum(depths.amax())
        owed.sub_(depth)
        last = (depths == depth).int().argmax(0, keepdim=True)
        parents = rows.parents[0, :nodes].where(metadata.path_depths[last][0, :nodes] > 1, len(chosen))
        chosen.copy_(torch.cat([chosen, chosen[:1]]).scatter_(0, parents, rows.tokens[:nodes])[:-1])
        return self._ops.accept(metadata, chosen, spare_slot)
