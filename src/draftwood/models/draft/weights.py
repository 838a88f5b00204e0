"""A draft network's tensors: the order of their RoPE channels, and the maps of a reduced vocabulary."""

import re

import numpy as np

from draftwood.core.arrays import Ints
from draftwood.core.errors import DraftwoodError
from draftwood.models.draft.config import DraftConfig
from draftwood.models.loader import TensorShapes
from draftwood.models.rope import halves_from_pairs
from draftwood.weights.checkpoint import Checkpoint
from draftwood.weights.formats import StoredTensor
from draftwood.weights.source import WeightSource

_ROTATED = re.compile(r"self_attn\.[qk]_(proj|norm)\.")


class DraftWeights(WeightSource):
    def __init__(self, checkpoint: Checkpoint, config: DraftConfig) -> None:
        super().__init__(checkpoint.name, checkpoint.weight_files(), checkpoint.config_name, checkpoint.open_weights)
        # DSpark's confidence head only estimates how likely a draft is to be accepted.
        self.rename(lambda name: None if name.startswith("confidence_head.") else name)
        self._config = config

    def read_weight(self, name: str) -> StoredTensor:
        """Our RoPE pairs a head's two halves. For a network that pairs adjacent channels, the even ones go first.

        Queries and keys are reordered alike, so their products stay the same.
        """
        tensor = super().read_weight(name)
        if not (self._config.adjacent_rope_pairs and _ROTATED.search(name)):
            return tensor
        head_dim = self._config.backbone.layers[0].head_dim
        return tensor.take(halves_from_pairs(np.arange(tensor.shape[0]).reshape(-1, head_dim)).ravel())

    def vocabulary_shapes(self) -> TensorShapes:
        """A whole vocabulary needs neither map, and `t2d` only repeats `d2t`."""
        whole, reduced = self._config.backbone.vocab_size, self._config.draft_vocab_size
        shapes: TensorShapes = {"t2d": (whole,)} if "t2d" in self.shapes else {}
        if "d2t" in self.shapes or reduced < whole:
            shapes["d2t"] = (reduced,)
        return shapes

    def target_ids(self) -> Ints:
        """The target's id for each draft token. `d2t` holds offsets, and `t2d` marks the same ids."""
        ids: Ints = np.arange(self._config.draft_vocab_size)
        if "d2t" not in self.shapes:
            return ids
        offsets = self.read("d2t")
        if offsets.encoding in ("int32", "int64"):
            ids += offsets.numpy()
            marked = np.flatnonzero(self.read("t2d").numpy()) if "t2d" in self.shapes else np.unique(ids)
            if np.array_equal(ids, marked) and ids[0] >= 0 and ids[-1] < self._config.backbone.vocab_size:
                return ids
        raise DraftwoodError(
            f"The tensor d2t of {self.name} does not hold integer offsets to the ids that t2d marks. Download it again."
        )
