"""A model's own MTP head. As in EAGLE-3, KV index t holds the target's state at position t and the token at t + 1."""

from collections.abc import Sequence
from copy import copy
from functools import partial

from draftwood.backends.base import OUTPUT_BLOCK, TopLogprobs
from draftwood.core.arrays import Activations, Floats, Ints
from draftwood.core.batch import ForwardBatch
from draftwood.core.drafting import Drafter, DraftRequest
from draftwood.core.errors import DraftwoodError
from draftwood.core.tree import Tree
from draftwood.drafters.autoregressive import AutoregressiveDrafter, Ranker
from draftwood.drafters.network import drafter_format
from draftwood.drafters.shortlist import SHORTLIST_TOKENS, Shortlist
from draftwood.models.config import ModelConfig
from draftwood.models.decoder import FamilyModel
from draftwood.models.draft.mtp import MtpNetwork, mtp_shapes
from draftwood.models.language_model import LanguageModel
from draftwood.models.loader import BackendLoader, require_memory
from draftwood.models.registry import parse_model
from draftwood.models.tensors import MTP, is_mtp_head_only, open_weights
from draftwood.weights.formats import INT4
from draftwood.weights.hub import Checkpoint

MTP_HEAD = "mtp"
_TARGET_TOP_K = 8  # the target's best tokens at each node join the shortlist


def has_mtp_head(target: LanguageModel) -> bool:
    """It checks the tensors, since transformers drops them from a fine-tune but keeps the config's MTP keys."""
    return isinstance(target, FamilyModel) and any(name.startswith(MTP) for name in target.weights.shapes)


class MtpDrafter(AutoregressiveDrafter):
    """Its passes give hidden states in place of logits, since each round ranks its own shortlist."""

    @classmethod
    def recognise(cls, checkpoint: Checkpoint, target: ModelConfig, target_name: str) -> ModelConfig | None:
        if not is_mtp_head_only(checkpoint):
            return None
        config = parse_model(checkpoint.config, checkpoint.name)
        if (config.hidden_size, config.vocab_size) != (target.hidden_size, target.vocab_size):
            raise DraftwoodError(f"{checkpoint.name} is the MTP head of another model than {target_name}.")
        return config

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig, target: LanguageModel, dtype: str) -> None:
        if not (isinstance(target, FamilyModel) and config.mtp_layer):
            raise DraftwoodError(f"{target.name} takes no MTP head: only a Qwen3.5 that is loaded from its files does.")
        backend, layer, weights = target.backend, config.mtp_layer, open_weights(checkpoint, config)
        weights.rename(lambda name: name if name.startswith(MTP) else None)
        weights.check(shapes := mtp_shapes(layer))
        quantized = drafter_format(dtype)
        if quantized and target.format.bytes_per_weight < 1:
            quantized = INT4
        format = backend.weight_format(config.stored, quantized)
        require_memory(checkpoint.name, shapes, format, backend)
        network = MtpNetwork(layer, BackendLoader(weights, backend, quantized), target)

        specs = [layer.cache_spec]
        super().__init__(checkpoint, backend, partial(backend.cache, specs), backend.page_bytes(specs), target.config)
        self.name, self.checkpoint_folder, self.grows_on_device = MTP_HEAD, None, False
        self.feature_layers, self.hidden_size = (target.config.num_layers,), layer.hidden_size
        self._head, self.draft_vocab_size = target.head, config.vocab_size
        self._shortlist_size = config.vocab_size
        if quantized in backend.quantized_formats:
            self._shortlist_size = min(SHORTLIST_TOKENS, config.vocab_size)
        self._shortlist = Shortlist(config.vocab_size, self._shortlist_size)
        self.target_top_k = _TARGET_TOP_K if self._shortlist_size < config.vocab_size else 0
        self._identity = [MTP_HEAD, *layer.sizes, format.bytes_per_weight, self._shortlist_size]
        self._prefill = backend.compile(network.prefill, [self.hidden_size])
        self._draft = backend.compile(network.draft, [self.hidden_size])

    def identity(self) -> object:
        return self._identity

    def for_new_engine(self) -> Drafter:
        fresh = copy(self)
        fresh._shortlist = Shortlist(self.draft_vocab_size, self._shortlist_size)
        return fresh

    def observe_target(self, text: Sequence[int], tree: Tree, top_tokens: Ints, top_logprobs: Floats) -> None:
        self._shortlist.note(top_tokens)

    def prefill(self, batch: ForwardBatch, features: Activations | None) -> list[Activations]:
        [hidden] = self._prefill(features, batch=batch, cache=self.cache)
        return [hidden, hidden]

    def draft_level(self, batch: ForwardBatch, parent_hidden: Activations | None) -> list[Activations]:
        [hidden] = self._draft(parent_hidden, batch=batch, cache=self.cache)
        return [hidden, hidden]

    def ranker(self, requests: Sequence[DraftRequest]) -> Ranker:
        blocks = self._shortlist.blocks(request.tokens for request in requests)
        width = len(blocks) * OUTPUT_BLOCK - max(0, (int(blocks[-1]) + 1) * OUTPUT_BLOCK - self.draft_vocab_size)

        def rank(hidden: Activations, count: int) -> TopLogprobs:
            top = self.backend.top_logprobs(self.backend.linear_blocks(hidden, self._head, blocks), count, width)
            return top._replace(tokens=blocks[top.tokens // OUTPUT_BLOCK] * OUTPUT_BLOCK + top.tokens % OUTPUT_BLOCK)

        return rank
