"""A draft network's tensors: the order of their RoPE channels, and the maps of a reduced vocabulary."""

import re
from dataclasses import replace

import numpy as np

from draftwood.core.arrays import Ints
from draftwood.core.errors import DraftwoodError
from draftwood.models.config import ModelConfig
from draftwood.models.loader import TensorShapes
from draftwood.weights.formats import StoredTensor
from draftwood.weights.hub import Checkpoint
from draftwood.weights.source import WeightSource

_ROTATED = re.compile(r"self_attn\.[qk]_(proj|norm)\.")


class DraftWeights(WeightSource):
    def __init__(
        self, checkpoint: Checkpoint, backbone: ModelConfig, draft_vocab_size: int, adjacent_rope_pairs: bool
    ) -> None:
        super().__init__(checkpoint, checkpoint.weight_files(), checkpoint.config_name)
        if checkpoint.adapter:
            checkpoint.adapter.replace_in(self)
        self._vocab_size, self._draft_vocab_size = backbone.vocab_size, draft_vocab_size
        self._head_dim, self._adjacent_rope_pairs = backbone.layers[0].head_dim, adjacent_rope_pairs

    def read_weight(self, name: str) -> StoredTensor:
        """Our RoPE pairs a head's two halves. For a network that pairs adjacent channels, the even ones go first.

        Queries and keys are reordered alike, so their products stay the same.
        """
        tensor = super().read_weight(name)
        if not (self._adjacent_rope_pairs and _ROTATED.search(name)):
            return tensor
        pairs = tensor.data.reshape(tensor.shape[0] // self._head_dim, self._head_dim // 2, 2, -1)
        return replace(tensor, data=pairs.swapaxes(1, 2).flatten())

    def vocabulary_shapes(self) -> TensorShapes:
        """A whole vocabulary needs neither map, and `t2d` only repeats `d2t`."""
        shapes: TensorShapes = {"t2d": (self._vocab_size,)} if "t2d" in self.shapes else {}
        if "d2t" in self.shapes or self._draft_vocab_size < self._vocab_size:
            shapes["d2t"] = (self._draft_vocab_size,)
        return shapes

    def target_ids(self) -> Ints:
        """The target's id for each draft token. `d2t` holds offsets, and `t2d` marks the same ids."""
        ids: Ints = np.arange(self._draft_vocab_size)
        if "d2t" not in self.shapes:
            return ids
        offsets = self.read("d2t")
        if offsets.encoding in ("int32", "int64"):
            ids += offsets.numpy()
            marked = np.flatnonzero(self.read("t2d").numpy()) if "t2d" in self.shapes else np.unique(ids)
            if np.array_equal(ids, marked) and ids[0] >= 0 and ids[-1] < self._vocab_size:
                return ids
        raise DraftwoodError(
            f"The tensor d2t of {self.name} does not hold integer offsets to the ids that t2d marks. Download it again."
        )
