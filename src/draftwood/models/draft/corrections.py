"""The small heads that correct a block drafter's logits by the path so far."""

from abc import ABC, abstractmethod

from draftwood.backends.base import Matrix, Ops, Value
from draftwood.models.draft.block import BlockConfig, BlockNetwork
from draftwood.models.layers import Scale
from draftwood.models.loader import Loader


class Correction(ABC):
    """logits = base_logits + code @ table.T, where the code depends on the node's path."""

    embedding: Matrix  # a node's token is looked up here
    table: Matrix  # [draft vocabulary, code]
    input_widths: tuple[int, int, int]  # of `step`
    has_state = False  # if not, `step` does not read the state

    @abstractmethod
    def step(self, ops: Ops, token: Value, hidden: Value, state: Value) -> list[Value]:
        """A node's code and state, from its token, the hidden state at its children's depth, and its parent's state."""

    def apply(self, ops: Ops, logits: Value, code: Value) -> list[Value]:
        return [ops.elementwise("add", logits, *ops.linear(code, [self.table]))]


class GruCorrection(Correction):
    """Domino's correction. A round starts from a state of zeros."""

    has_state = True

    def __init__(self, config: BlockConfig, load: Loader, embedding: Matrix) -> None:
        self.embedding = embedding
        self._scale_embedding = Scale(load, config.backbone.embedding_scale)
        self.input_widths = config.backbone.hidden_size, config.backbone.hidden_size, config.gru_size
        self.from_token = load.split("prefix_gru.weight_ih_l0", 3)
        self.from_state = load.split("prefix_gru.weight_hh_l0", 3)
        self.down = load.matrix("embed_proj.0")
        self.table = load.matrix("embed_proj.2")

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


class BridgeCorrection(Correction):
    """DSpine's correction. It repeats the bridge's last write, with the last token's code for the predecessor's.

    The LM head is linear, so the change in the final hidden state is the code, and the head is the table.
    """

    def __init__(self, config: BlockConfig, load: Loader, network: BlockNetwork) -> None:
        assert network.bridge is not None
        self._network, self._bridge = network, network.bridge
        self.embedding, self.table = network.bridge.codebook, network.head
        self._widths = [config.backbone.hidden_size] * 2 + [config.bridge_rank]
        self._scale_code = Scale(load, config.logit_scale)
        self._negate = Scale(load, -1)
        self.input_widths = config.code_size, sum(self._widths), 1

    def step(self, ops: Ops, token: Value, hidden: Value, state: Value) -> list[Value]:
        final, unwritten, gate = ops.split(hidden, self._widths)
        written = self._bridge.write(ops, -1, unwritten, gate, self._bridge.scale_codebook(ops, token))
        change = ops.elementwise("add", self._network.final_norm(ops, written), self._negate(ops, final))
        return [self._scale_code(ops, change), state]


def load_correction(config: BlockConfig, load: Loader, network: BlockNetwork) -> Correction | None:
    if not config.correction_size:
        return None
    match config.kind:
        case "dflash2":
            return SelectorCorrection(config, load)
        case "domino":
            return GruCorrection(config, load, network.embedding)
        case "dspine":
            return BridgeCorrection(config, load, network)
    return MarkovCorrection(config, load)
