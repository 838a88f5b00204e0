"""The decoder of the Llama, Mistral, Qwen2 and Qwen3 families."""

from collections.abc import Sequence
from functools import partial

from draftwood.backends.base import Backend, Cache, Matrix, Ops, Program, Value
from draftwood.core.span import Span
from draftwood.models.config import ModelConfig
from draftwood.models.hub import Checkpoint
from draftwood.models.language_model import LanguageModel, PassOutput
from draftwood.models.layer import Layer, layer_shapes
from draftwood.models.weights import BackendLoader, Weights, require_memory


def decoder_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    table = (config.vocab_size, config.hidden_size)
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": table[1:]}
    for index in range(config.layers):
        shapes |= layer_shapes(config, f"model.layers.{index}")
    return shapes if config.tied_head else shapes | {"lm_head.weight": table}


class Decoder(LanguageModel):
    def __init__(self, checkpoint: Checkpoint, config: ModelConfig, backend: Backend, quantize: bool = False) -> None:
        shapes = decoder_shapes(config)
        require_memory(checkpoint.name, shapes, config.stored, backend, quantize)
        self.weights = Weights(checkpoint)
        # Like transformers, use a stored head that differs from the embedding even if the config ties them.
        own_head = not config.tied_head or self._stores_another_head()
        self.weights.check(shapes, ignored=("rotary_emb.inv_freq", "lm_head.weight"))
        self.name, self.config, self.backend, self.quantized = checkpoint.name, config, backend, quantize
        load = BackendLoader(self.weights, backend, quantize)
        self._layers = [Layer(config, load, f"model.layers.{index}", index) for index in range(config.layers)]
        self._norm = load.vector("model.norm")
        self._head_name = "lm_head" if own_head else "model.embed_tokens"
        self.head = load.matrix(self._head_name)
        self.embedding = load.matrix("model.embed_tokens") if own_head else self.head
        self.page_bytes, self.hidden_size = backend.page_bytes(config.cache), config.hidden_size
        self._programs: dict[tuple[int, ...], Program] = {}

    def _stores_another_head(self) -> bool:
        head, table, shapes = "lm_head.weight", "model.embed_tokens.weight", self.weights.shapes
        if head not in shapes or shapes[head] != shapes.get(table):
            return False
        return not self.weights.floats(head).equal(self.weights.floats(table))

    def __call__(self, span: Span, cache: Cache, taps: tuple[int, ...] = ()) -> PassOutput:
        if taps not in self._programs:
            self._programs[taps] = self.backend.compile(partial(self.network, taps=taps))
        logits, hidden, *features = self._programs[taps](span=span, cache=cache)
        return PassOutput(logits, features[0] if features else None, hidden)

    def network(self, ops: Ops, taps: Sequence[int] = ()) -> list[Value]:
        x = ops.embed(self.embedding)
        tapped = {0: x}
        *layers, last = self._layers
        for done, layer in enumerate(layers, 1):
            x = layer(ops, x)
            if done in taps:
                tapped[done] = x
        if len(self._layers) in taps:
            x = tapped[len(self._layers)] = last(ops, x)
            x = ops.select(x)
        else:  # nothing reads the last feed-forward block's output for the other rows
            x = last.feed_forward(ops, ops.select(last.attended(ops, x)))
        hidden = ops.norm(x, self._norm, self.config.eps)
        outputs = [*ops.linear(hidden, [self.head]), hidden]
        return [*outputs, ops.concat([tapped[tap] for tap in taps])] if taps else outputs

    def new_cache(self, pages: int) -> Cache:
        return self.backend.cache(self.config.cache, pages)

    def draft_head(self, quantize: bool) -> Matrix:
        """It is most of such a drafter's work, so it gets an 8-bit copy."""
        if not quantize or self.quantized or not self.backend.quantizes:
            return self.head
        return BackendLoader(self.weights, self.backend, quantize).matrix(self._head_name)

    def identity(self) -> object:
        return [*self.config.sizes, self.backend.weight_bytes(self.config.stored, self.quantized)]
