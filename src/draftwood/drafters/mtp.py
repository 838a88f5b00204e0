"""A model's own MTP head. As in EAGLE-3, KV index t holds the target's state at position t and the token at t + 1."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from copy import copy
from functools import lru_cache

import numpy as np

from draftwood.backends.base import OUTPUT_BLOCK, Ops, TopLogprobs, Value
from draftwood.core.arrays import Activations, Bools, Floats, Ints
from draftwood.core.batch import ForwardBatch
from draftwood.core.errors import DraftwoodError
from draftwood.core.tree import Tree
from draftwood.drafters.autoregressive import AutoregressiveDrafter, Ranker
from draftwood.drafters.base import Drafter, DraftRequest
from draftwood.models.config import ModelConfig
from draftwood.models.decoder import FamilyModel
from draftwood.models.draft.mtp import MtpNetwork, mtp_shapes
from draftwood.models.language_model import LanguageModel
from draftwood.models.registry import parse_model
from draftwood.models.tensors import MTP, MTP_COPIES, MTP_LAYER, has_mtp_tensors, is_mtp_head_only, open_weights
from draftwood.weights.checkpoint import Checkpoint
from draftwood.weights.formats import INT4

SHORTLIST_TOKENS = 2**16
_LAST_TOKENS = 1024  # of the vocabulary, where the special tokens are
_RECENT_TEXT = 1024  # tokens
_MAX_SHORTLISTS = 512
MTP_HEAD = "mtp"
_TARGET_TOP_K = 8  # the target's best tokens at each node join the shortlist
_UNLISTED = -1e4  # the logit of a token that only another request's shortlist has


class Shortlist:
    """The part of a large vocabulary that a drafter ranks, so that a step reads only that part of the LM head.

    Half of it is fixed: the lowest ids, which are a BPE tokenizer's commonest tokens, and the special tokens at the
    end. The other half follows the text's language and subject: it takes the tokens that were last in the text or among
    the target's predictions. A token brings its whole block of the LM head with it.
    """

    def __init__(self, vocab_size: int, size: int) -> None:
        count = math.ceil(vocab_size / OUTPUT_BLOCK)
        self._blocks = math.ceil(size / OUTPUT_BLOCK)  # how many of them it lists
        self._last_seen = -np.arange(count) / count  # by block; at first, lower ids count as more recent
        # The fixed blocks never expire.
        self._last_seen[: self._blocks // 2] = np.inf
        self._last_seen[-min(_LAST_TOKENS, size // 4) // OUTPUT_BLOCK :] = np.inf
        self._time = 0

    def add(self, tokens: Ints) -> None:
        self._time += 1
        np.maximum.at(self._last_seen, tokens.ravel() // OUTPUT_BLOCK, self._time)

    def blocks(self, texts: Iterable[Sequence[int]]) -> Ints:
        """The indices of the blocks to rank for these texts, in ascending order."""
        times = self._last_seen.copy()
        for text in texts:
            blocks = np.array(text[-_RECENT_TEXT:]) // OUTPUT_BLOCK
            times[blocks] = np.maximum(times[blocks], self._time + 1)
        return np.sort(np.argpartition(-times, self._blocks - 1)[: self._blocks])


def _shortlists(vocab_size: int, size: int) -> Callable[[Hashable], Shortlist]:
    """One for each `DraftRequest.memory`."""
    return lru_cache(_MAX_SHORTLISTS)(lambda memory: Shortlist(vocab_size, size))


def has_mtp_head(target: LanguageModel) -> bool:
    """It checks the tensors, since transformers drops them from a fine-tune but keeps the config's MTP keys."""
    return isinstance(target, FamilyModel) and has_mtp_tensors(target.weights)


class MtpDrafter(AutoregressiveDrafter):
    """Outside CUDA graphs its passes give hidden states in place of logits, since a round ranks its own shortlist."""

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
            raise DraftwoodError(f"{target.name} takes no MTP head: only some of Draftwood's own families do.")
        super().__init__(checkpoint, config, target, dtype)
        layer = config.mtp_layer
        shapes = mtp_shapes(layer)
        weights = open_weights(checkpoint, config)
        weights.rename(lambda name: name if name.startswith(MTP) else None)
        weights.check(shapes, ignored=(*MTP_COPIES, *layer.unused(MTP_LAYER)))
        if self._quantized and target.format.bytes_per_weight < 1:
            self._quantized = INT4
        load, format = self._loader(weights, shapes, config.stored)
        self._network = MtpNetwork(layer, load, target)
        self._allocate_cache_of([layer.cache_spec], target.config.context)

        self.name = MTP_HEAD
        self.checkpoint_folder = None
        self.feature_layers = (target.config.num_layers,) * config.streams
        self.hidden_size = layer.residual_size
        self._head = target.head
        self.draft_vocab_size = self._shortlist_size = config.vocab_size
        if self._quantized in self.backend.quantized_formats and config.vocab_size > SHORTLIST_TOKENS:
            self._shortlist_size = SHORTLIST_TOKENS
            self.target_top_k = _TARGET_TOP_K
        self._shortlist_of = _shortlists(config.vocab_size, self._shortlist_size)
        self._identity = [MTP_HEAD, *layer.sizes, format.bytes_per_weight, self._shortlist_size]
        self.capturable = self.backend.captures_graphs
        self._prefill = self.backend.compile(self._prefill_network, [self.hidden_size])
        self._draft = self.backend.compile(self.level_network, [self.hidden_size])

    def _prefill_network(self, ops: Ops, features: Value) -> Sequence[Value]:
        return self._outputs(ops, *self._network.prefill(ops, features))

    def level_network(self, ops: Ops, parent_hidden: Value) -> Sequence[Value]:
        return self._outputs(ops, *self._network.draft(ops, parent_hidden))

    def _outputs(self, ops: Ops, hidden: Value, passed: Value) -> Sequence[Value]:
        return [ops.linear(hidden, [self._head])[0] if self.capturable else hidden, passed]

    def for_new_engine(self) -> Drafter:
        fresh = copy(self)
        fresh._shortlist_of = _shortlists(self.draft_vocab_size, self._shortlist_size)
        return fresh

    def observe_target(self, request: DraftRequest, tree: Tree, top_tokens: Ints, top_logprobs: Floats) -> None:
        self._shortlist_of(request.memory).add(top_tokens)

    def prefill(self, batch: ForwardBatch, features: Activations | None) -> list[Activations]:
        return self._prefill(features, batch=batch, cache=self.cache)

    def draft_level(self, batch: ForwardBatch, parent_hidden: Activations | None) -> list[Activations]:
        return self._draft(parent_hidden, batch=batch, cache=self.cache)

    def ranker(self, requests: Sequence[DraftRequest]) -> Ranker:
        if self.capturable:
            return super().ranker(requests)
        lists = {
            memory: self._shortlist_of(memory).blocks(each.tokens for each in requests if each.memory == memory)
            for memory in {request.memory for request in requests}
        }
        blocks = np.unique(np.concatenate(list(lists.values())))
        unlisted = np.array([~np.isin(blocks, lists[request.memory]) for request in requests])
        width = len(blocks) * OUTPUT_BLOCK - max(0, (int(blocks[-1]) + 1) * OUTPUT_BLOCK - self.draft_vocab_size)

        def rank(hidden: Activations, nodes: Bools, count: int) -> TopLogprobs:
            logits = self.backend.linear_blocks(hidden, self._head, blocks)
            if unlisted.any():
                logits[unlisted[np.nonzero(nodes)[0]].repeat(OUTPUT_BLOCK, axis=1)] = _UNLISTED
            top = self.backend.top_logprobs(logits, count, width)
            return top._replace(tokens=blocks[top.tokens // OUTPUT_BLOCK] * OUTPUT_BLOCK + top.tokens % OUTPUT_BLOCK)

        return rank
