"""The decoder that every family shares: an embedding, the family's layers, a final norm and the LM head."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from draftwood.backends.base import Backend, Matrix, Ops, Program, Value
from draftwood.cache.kv_cache import KVCache
from draftwood.cache.specs import KVSpec
from draftwood.core.batch import ForwardBatch
from draftwood.core.errors import DraftwoodError, warn
from draftwood.models.config import ModelConfig
from draftwood.models.embedding_models import embedding_model_error, is_bare_backbone
from draftwood.models.hyper_connections import StreamMean
from draftwood.models.language_model import LanguageModel, ModelOutput
from draftwood.models.layers import FinalNorm, Scale, Softcap
from draftwood.models.loader import BackendLoader, TensorShapes, format_for, mean_format, require_memory
from draftwood.models.tensors import decoder_shapes, is_mtp_head_only, open_weights, require_adaptable, unused_tensors
from draftwood.weights.checkpoint import Checkpoint
from draftwood.weights.formats import BLOCK_FORMATS, FLOAT_FORMATS, WeightFormat, block_format
from draftwood.weights.source import EMBEDDING, HEAD, WeightSource


def _overall_format(
    checkpoint: Checkpoint, config: ModelConfig, backend: Backend, quantized: WeightFormat | None
) -> WeightFormat:
    """The name of the matrices' commonest format, and their mean size. Warns of any that must be dequantized."""
    weights = Counter[WeightFormat]()
    widened = Counter[str]()
    # Other checkpoints have one encoding, so they can be refused for their size before they are downloaded.
    mixed = open_weights(checkpoint, config) if checkpoint.encodings else None
    for name, shape in decoder_shapes(config).items():
        if len(shape) == 2:
            encoding = (
                checkpoint.encodings[mixed.stored_name(name)] if mixed and name in mixed.shapes else config.stored
            )
            encoding = config.expert_encoding if config.expert_encoding and ".experts." in name else encoding
            format = block_format(backend.weight_format(encoding, format_for(name, quantized)), shape[1])
            weights[format] += math.prod(shape)
            if encoding not in FLOAT_FORMATS and format.name not in BLOCK_FORMATS:
                widened[encoding] += int(math.prod(shape) * format.bytes_per_weight)
    overall = mean_format(weights)
    if widened:
        size = overall.bytes_per_weight * weights.total()
        warn(
            f"This back end has no kernels for {', '.join(sorted(widened))}, so those weights of {checkpoint.name} are "
            f"widened. They take {widened.total() / 1e6:,.0f} MB, and the whole model {size / 1e6:,.0f} MB."
        )
    return overall


class FamilyModel(LanguageModel):
    """A model that runs through its family's file, in one process or on several ranks."""

    weights: WeightSource
    norm: FinalNorm
    head: Matrix


class Decoder(FamilyModel):
    capturable = True

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: ModelConfig,
        backend: Backend,
        quantized: WeightFormat | None,
        kv_dtype: str | None = None,
    ) -> None:
        if is_mtp_head_only(checkpoint):
            raise DraftwoodError(
                f"{checkpoint.name} holds only an MTP head, which is a drafter. "
                "Give the model that it was made for, and this as the drafter."
            )
        shapes = decoder_shapes(config)
        backend = backend if config.has_static_shapes else backend.for_dynamic_shapes()
        require_adaptable(checkpoint, config)
        self.format = _overall_format(checkpoint, config, backend, quantized)
        self.kv_dtype = kv_dtype if kv_dtype in backend.kv_dtypes[1:] else None
        held, held_shapes = self._held_part(config)
        self._cache_specs = [
            replace(spec, dtype=self.kv_dtype) if isinstance(spec, KVSpec) else spec for spec in held.cache_specs
        ]
        require_memory(checkpoint.name, held_shapes, self.format, backend)
        self.weights = open_weights(checkpoint, config)
        self._check_weights(checkpoint, config, shapes)

        # Like transformers, use a stored head that differs from the embedding even if the config ties them.
        own_head = not config.tied_head or self._stores_another_head()
        self.name, self.config, self.backend = checkpoint.name, config, backend
        load = self._loader(checkpoint, quantized)
        self._layer_inputs = config.layer_inputs.build(load) if config.layer_inputs else None
        self._layers = [layer.build(load, f"model.layers.{index}", index) for index, layer in enumerate(held.layers)]
        self.norm = FinalNorm(config.layers[-1], load, "model", config.eps, config.logit_scale)
        self._stream_mean = StreamMean(load, config.streams, config.hidden_size) if config.streams > 1 else None
        self._scale_embedding = Scale(load, config.embedding_scale)
        self._softcap = Softcap(load, config.logit_softcap)
        self.head_name = "lm_head" if own_head else "model.embed_tokens"
        self.head = load.matrix(self.head_name)  # drafters use these two, without the adapter's products
        self.embedding = load.matrix("model.embed_tokens") if own_head else self.head
        self._head = load.adapted(["lm_head"], [self.head], self.head_name)
        self._embedding = load.adapted(["model.embed_tokens"], [self.embedding], embedding=True)

        self._adapter_weights = (
            sum(map(math.prod, checkpoint.adapter.weights.shapes.values())) if checkpoint.adapter else 0
        )
        self._layout = [checkpoint.config, checkpoint.encodings, held.sizes]
        self.page_bytes = backend.page_bytes(self._cache_specs)
        self.hidden_size = config.hidden_size
        self._programs: dict[tuple[int, ...], Program] = {}

    def _held_part(self, config: ModelConfig) -> tuple[ModelConfig, TensorShapes]:
        """The layers and tensors that this process loads."""
        return config, decoder_shapes(config)

    def _loader(self, checkpoint: Checkpoint, quantized: WeightFormat | None) -> BackendLoader:
        return BackendLoader(self.weights, self.backend, quantized, checkpoint.adapter)

    def _check_weights(self, checkpoint: Checkpoint, config: ModelConfig, shapes: TensorShapes) -> None:
        weights = self.weights
        if is_bare_backbone(weights.shapes):
            raise embedding_model_error(checkpoint.name)
        if config.tied_head and HEAD in weights.shapes:  # an adapter that adds tokens leaves it at the old size
            shapes = shapes | {HEAD: weights.shapes[HEAD] if checkpoint.adapter else shapes[EMBEDDING]}
        weights.check(shapes, ignored=unused_tensors(weights, config))
        # It often ends the file, and only the family says whether its weights may be zeros.
        if not (config.layers[-1].norm_offset or weights.read("model.norm.weight").data.any()):
            raise DraftwoodError(f"{checkpoint.name} is damaged: model.norm.weight is all zeros. Download it again.")

    def _stores_another_head(self) -> bool:
        shapes = self.weights.shapes
        if HEAD not in shapes or shapes[HEAD] != shapes.get(EMBEDDING):
            return False
        return not self.weights.read_weight(HEAD).equals(self.weights.read_weight(EMBEDDING))

    def __call__(self, batch: ForwardBatch, cache: KVCache, aux_layers: tuple[int, ...] = ()) -> ModelOutput:
        if aux_layers not in self._programs:
            self._programs[aux_layers] = self.backend.compile(partial(self.network, aux_layers=aux_layers))
        logits, hidden, *features = self._programs[aux_layers](batch=batch, cache=cache)
        return ModelOutput(logits, features[0] if features else None, hidden)

    def network(self, ops: Ops, aux_layers: Sequence[int] = ()) -> list[Value]:
        x = self._scale_embedding(ops, self._embedding.embed(ops))
        hidden_states = {0: x}
        inputs = [[each] for each in self._layer_inputs(ops, x)] if self._layer_inputs else [[]] * len(self._layers)
        x = ops.concat([x] * self.config.streams) if self._stream_mean else x
        *layers, last = self._layers
        for index, layer in enumerate(layers):
            x = layer(ops, x, *inputs[index])
            if index + 1 in aux_layers:
                hidden_states[index + 1] = x
        if len(self._layers) in aux_layers:
            x = hidden_states[len(self._layers)] = last(ops, x, *inputs[-1])
            x = ops.select(x)
        else:  # the last MLP is needed only for the rows that get logits
            x = last.mlp_block(ops, *map(ops.select, [last.mixer_block(ops, x), *inputs[-1]]))
        hidden = self.norm(ops, x)
        outputs = [self._softcap(ops, *self._head(ops, hidden)), hidden]
        return [*outputs, self._features(ops, hidden_states, aux_layers)] if aux_layers else outputs

    def _features(self, ops: Ops, hidden_states: dict[int, Value], aux_layers: Sequence[int]) -> Value:
        """With hyper-connections a layer gives its streams' mean, unless the last is listed once for each stream."""
        if not (mean := self._stream_mean):
            return ops.concat([hidden_states[index] for index in aux_layers])
        if list(aux_layers) == [len(self._layers)] * self.config.streams:
            return hidden_states[len(self._layers)]
        return ops.concat([mean(ops, hidden_states[index]) if index else hidden_states[0] for index in aux_layers])

    def new_cache(self, pages: int) -> KVCache:
        return self.backend.cache(self._cache_specs, pages)

    def check_kernels(self) -> None:
        self.backend.check_kernels(self.network, self._cache_specs, self.embedding, [self.identity(), *self._layout])
        if not self.config.has_static_shapes:  # the kernels may have failed
            self.backend = self.backend.for_dynamic_shapes()

    def draft_head(self, quantized: WeightFormat | None) -> Matrix:
        """The LM head is most of a draft network's work, so a quantized copy is worth its memory."""
        if quantized not in self.backend.quantized_formats or self.format.bytes_per_weight < 2:
            return self.head
        return BackendLoader(self.weights, self.backend, quantized).matrix(self.head_name)

    def identity(self) -> object:
        return [
            *self.config.sizes,
            self.format.bytes_per_weight,
            self.format.name,
            self.kv_dtype,
            self._adapter_weights,
        ]
