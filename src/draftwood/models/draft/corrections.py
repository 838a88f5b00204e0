"""Small heads that correct a block's logits by the path so far: logits = base_logits + code @ table.T."""

from abc import ABC, abstractmethod

from draftwood.backends.base import Matrix, Ops, Value
from draftwood.models.draft.block_config import BlockConfig
from draftwood.models.layers import Scale
from draftwood.models.loader import Loader, TensorShapes


def correction_shapes(config: BlockConfig) -> TensorShapes:
    hidden, gru, code = config.backbone.hidden_size, config.gru_size, config.correction_size
    embedding, table = (config.backbone.vocab_size, code), (config.draft_vocab_size, code)
    if config.kind == "dflash2":
        return {
            "candidate_selector.hidden_projection.weight": (code, hidden),
            "candidate_selector.predecessor_codebook": embedding,
            "candidate_selector.successor_codebook": table,
        }
    if config.kind == "domino":
        return {
            "prefix_gru.weight_ih_l0": (3 * gru, hidden),
            "prefix_gru.weight_hh_l0": (3 * gru, gru),
            "embed_proj.0.weight": (code, hidden + gru),
            "embed_proj.2.weight": table,
        }
    shapes: TensorShapes = {}
    if code:
        shapes |= {"markov_head.markov_w1.weight": embedding, "markov_head.markov_w2.weight": table}
    if config.confidence_inputs:
        shapes |= {"confidence_head.proj.weight": (1, config.confidence_inputs), "confidence_head.proj.bias": (1,)}
    return shapes


class Correction(ABC):
    embedding: Matrix  # a node's token is looked up here
    table: Matrix  # [draft vocabulary, code]
    input_widths: tuple[int, int, int]  # of `step`

    @abstractmethod
    def step(self, ops: Ops, token: Value, hidden: Value, state: Value) -> list[Value]:
        """A node's code and state, from its token, the hidden state at its children's depth, and its parent's state."""

    def apply(self, ops: Ops, logits: Value, code: Value) -> list[Value]:
        return [ops.elementwise("add", logits, *ops.linear(code, [self.table]))]


class GruCorrection(Correction):
    """Domino's correction. A round starts from a state of zeros."""

    def __init__(self, config: BlockConfig, load: Loader, embedding: Matrix) -> None:
        self.embedding, self._scale_embedding = embedding, Scale(load, config.backbone.embedding_scale)
        self.input_widths = config.backbone.hidden_size, config.backbone.hidden_size, config.gru_size
        self.from_token = load.split("prefix_gru.weight_ih_l0", 3)
        self.from_state = load.split("prefix_gru.weight_hh_l0", 3)
        self.down, self.table = load.matrix("embed_proj.0"), load.matrix("embed_proj.2")

    def step(self, ops: Ops, token: Value, hidden: Value, state: Value) -> list[Value]:
        token = self._scale_embedding(ops, token)
        state = ops.elementwise("gru", *ops.linear(token, self.from_token), *ops.linear(state, self.from_state), state)
        return [ops.elementwise("silu", *ops.linear(ops.concat([hidden, state]), [self.down])), state]


class MarkovCorrection(Correction):
    """DSpark's correction. It sees only the last token."""

    def __init__(self, config: BlockConfig, load: Loader) -> None:
        self.embedding = load.matrix("markov_head.markov_w1")
        self.table = load.matrix("markov_head.markov_w2")
        self.input_widths = config.correction_size, config.backbone.hidden_size, 1

    def step(self, ops: Ops, token: Value, hidden: Value, state: Value) -> list[Value]:
        return [token, state]


class SelectorCorrection(Correction):
    """DFlash2's candidate selector. It sees the last token, weighted by the hidden state at its children's depth."""

    def __init__(self, config: BlockConfig, load: Loader) -> None:
        [self.embedding] = load.split("candidate_selector.predecessor_codebook", 1)
        [self.table] = load.split("candidate_selector.successor_codebook", 1)
        self._projection = load.matrix("candidate_selector.hidden_projection")
        self.input_widths = config.correction_size, config.backbone.hidden_size, 1

    def step(self, ops: Ops, token: Value, hidden: Value, state: Value) -> list[Value]:
        return [ops.elementwise("multiply", token, *ops.linear(hidden, [self._projection])), state]


def load_correction(config: BlockConfig, load: Loader, embedding: Matrix) -> Correction | None:
    if not config.correction_size:
        return None
    if config.kind == "dflash2":
        return SelectorCorrection(config, load)
    return GruCorrection(config, load, embedding) if config.kind == "domino" else MarkovCorrection(config, load)
