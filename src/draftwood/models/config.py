"""A model's architecture in the one form that the rest of Draftwood reads, and reading it from a config.json."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, TypeAlias

from draftwood.backends.base import Ops, Value
from draftwood.cache.specs import CacheSpec, KVSpec, StateSpec
from draftwood.core.errors import DraftwoodError, Unsupported, brief
from draftwood.core.params import checked_number
from draftwood.models.experts import ExpertsConfig
from draftwood.models.layers import LayerConfig
from draftwood.models.loader import Loader, TensorShapes
from draftwood.models.rope import RopeConfig

MAX_SIZE = 2**24
MAX_LAYERS = 4096
MAX_CONTEXT = 2**29
_LLAMA_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}
_MAX_EXPERTS = 2**17  # in all layers together
FROM_GGUF = "_from_gguf"  # set in a config that was made from GGUF's metadata, whose converter changes some tensors
_HALF_DTYPES = {"bfloat16": "bfloat16", "float16": "float16", "half": "float16"}

# From the embedded tokens, a further input for each layer's `mlp_block`.
LayerInputs: TypeAlias = Callable[[Ops, Value], list[Value]]


class LayerInputsConfig(Protocol):
    @property
    def tables(self) -> tuple[str, ...]:
        """Its tensors that have a row for each token."""

    def shapes(self) -> TensorShapes: ...

    def build(self, load: Loader) -> LayerInputs: ...


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerConfig, ...]
    context: int
    eps: float  # of the final norm
    tied_head: bool
    stored: str  # the checkpoint's encoding
    expert_encoding: str | None = None  # that of its routed experts, if it differs
    fp8: Mapping[str, Any] | None = None  # its `quantization_config`, if its matrices are 8-bit floats
    wrapped: bool = False  # transformers runs it, and `layers` only guides the sizes of a new drafter
    llama_like: bool = True  # whether a draft network can take over the RoPE settings of its config.json
    embedding_scale: float = 1.0
    overflows_float16: bool = False  # whether its activations are known to exceed float16's range
    logit_softcap: float = 0.0  # if set, the logits are softcap * tanh(logits / softcap)
    logit_scale: float = 1.0
    layer_inputs: LayerInputsConfig | None = None
    mtp_layer: LayerConfig | None = None  # that of its multi-token prediction head, if the checkpoint has one
    unadaptable_modules: tuple[str, ...] = ()  # ends of module names; stored in another form than an adapter expects
    module_names: Mapping[str, str] = field(default_factory=dict)  # the checkpoint's -> Llama's, where they differ

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @cached_property
    def parameters(self) -> int:
        """The weights that a token's pass reads: the layers and the LM head. An estimate, if the model is `wrapped`."""
        return sum(layer.parameters for layer in self.layers) + self.vocab_size * self.hidden_size

    @property
    def streams(self) -> int:
        """Of its residual."""
        return self.layers[-1].residual_size // self.layers[-1].hidden_size

    @property
    def default_dtype(self) -> str:
        """That of its activations on a GPU, unless it is float32."""
        return "bfloat16" if self.overflows_float16 else self.stored

    @property
    def has_static_shapes(self) -> bool:
        """Whether CUDA graphs can capture it even on PyTorch's operations."""
        return not any(layer.experts or isinstance(layer.cache_spec, StateSpec) for layer in self.layers)

    @property
    def cache_specs(self) -> list[CacheSpec]:
        extras = (spec for layer in self.layers for spec in layer.extra_cache_specs)
        return [*(layer.cache_spec for layer in self.layers), *extras]

    @property
    def sizes(self) -> list[object]:
        """The sizes that decide its speed, as JSON values."""
        return [self.vocab_size, *(layer.sizes for layer in self.layers)]

    def shard(self, ranks: int) -> "ModelConfig":
        """With the layers that each rank runs under tensor parallelism. Raises if a size does not divide."""
        return replace(self, layers=tuple(layer.shard(ranks) for layer in self.layers))


@contextmanager
def reading_config(name: str, source: str = "config.json") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a config can hold anything, and transformers raises many unrelated types
        cause = brief(error if isinstance(error, DraftwoodError) else error.__cause__ or error)
        kind = Unsupported if isinstance(error, Unsupported) else DraftwoodError
        raise kind(f"Cannot use the {source} of {name}: {cause}.") from error


class ConfigJson:
    """Reads a config.json as transformers does, older spellings included. Each family's file builds on this.

    A key that is left out takes the family's default, or else Llama's.
    """

    def __init__(self, raw: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self._defaults = _LLAMA_DEFAULTS | dict(defaults)
        self._values = self._defaults | dict(raw)
        self.num_layers = self.size("num_hidden_layers", most=MAX_LAYERS)

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def changed(self, **values: Any) -> "ConfigJson":
        return ConfigJson(self._values | values, self._defaults)

    def number(self, key: str) -> float:
        """A number that cannot be negative. Null is 0."""
        return float(checked_number(key, self.get(key) or 0, float, 0, 1e9))

    def size(self, key: str, if_null: int | None = None, least: int = 1, most: int = MAX_SIZE) -> int:
        value = self.get(key)
        return int(checked_number(key, value if if_null is None else value or if_null, int, least, most))

    def flag(self, key: str) -> bool:
        if (value := self.get(key)) not in (True, False, None):
            raise DraftwoodError(f"{key} must be true or false, not {value!r}")
        return bool(value)

    def per_layer(self, key: str, if_null: Sequence[Any]) -> Sequence[Any]:
        values = if_null if self.get(key) is None else self.get(key)
        if not isinstance(values, list) or len(values) < self.num_layers:
            raise DraftwoodError(f"{key} must be a list with an entry for each of the {self.num_layers} layers")
        return values[: self.num_layers]

    def layer_types(self, usual: str, period: int) -> Sequence[str]:
        """Each is `usual` or "full_attention". Unless they are listed, every `period`th is the latter."""
        default = [usual if (index + 1) % period else "full_attention" for index in range(self.num_layers)]
        return self._checked_layer_types(usual, default)

    def experts(self, top_k_key: str, normalize: bool) -> ExpertsConfig:
        key = next(filter(self.get, ("num_local_experts", "n_routed_experts")), "num_experts")
        count = self.size(key, most=_MAX_EXPERTS // self.num_layers)
        return ExpertsConfig(count, self.size(top_k_key, most=count), self.size("moe_intermediate_size"), normalize)

    def sigmoid_experts(self, shared_size: int) -> ExpertsConfig:
        """DeepSeek-V3's, which GLM and Nemotron share."""
        experts = self.experts("num_experts_per_tok", self.flag("norm_topk_prob"))
        groups = self.size("n_group", 1, most=experts.count)
        top_groups = self.size("topk_group", 1, most=groups)
        if experts.count % groups or experts.top_k > experts.count // groups * top_groups:
            raise DraftwoodError("n_group must divide the experts, and topk_group must leave enough of them")
        if self.get("scoring_func") not in (None, "sigmoid"):
            raise Unsupported(f"the scoring_func {self.get('scoring_func')!r} is unsupported")
        return replace(
            experts,
            sigmoid=True,
            scale=self.number("routed_scaling_factor") or 1.0,
            groups=groups,
            top_groups=top_groups,
            shared_size=shared_size,
        )

    def window(self) -> int:
        """The sliding window, or 0."""
        return self.size("sliding_window", 0, least=0, most=MAX_CONTEXT)

    def windows(self, sliding: Sequence[bool]) -> list[int]:
        """Each layer's sliding window, or 0. `sliding` says which layers have one, unless `layer_types` does."""
        if not self.window():
            return [0] * self.num_layers
        default = ["sliding_attention" if each else "full_attention" for each in sliding]
        kinds = self._checked_layer_types("sliding_attention", default)
        return [self.window() * (kind == "sliding_attention") for kind in kinds]

    def llama_layer(self, partial_rope: bool = False) -> LayerConfig:
        """With RoPE, full attention and no biases. A family changes what differs."""
        hidden = self.size("hidden_size")
        heads = self.size("num_attention_heads")
        kv_heads = self.size("num_key_value_heads", heads)
        head_dim = self.size("head_dim", hidden // heads, most=2**14)
        if heads % kv_heads or head_dim % 2:
            raise DraftwoodError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
        if self.get("hidden_act") not in ("silu", "swish"):
            raise Unsupported(f"the activation {self.get('hidden_act')!r} is unsupported; use a model with 'silu'")
        settings = self.rope_parameters()
        if settings["partial_rotary_factor"] != 1 and not partial_rope:
            raise Unsupported("partial RoPE is unsupported; use a model that rotates whole heads")
        rope = RopeConfig(settings, head_dim, self._context())
        return LayerConfig(hidden, self.size("intermediate_size"), heads, kv_heads, head_dim, self._eps(), rope)

    def model(self, layers: Sequence[LayerConfig]) -> ModelConfig:
        stored = self.get("dtype") or self.get("torch_dtype")
        if not any(isinstance(layer.cache_spec, KVSpec) for layer in layers):
            raise Unsupported("a model with no attention layer is unsupported")
        return ModelConfig(
            vocab_size=self.size("vocab_size"),
            hidden_size=self.size("hidden_size"),
            layers=tuple(layers),
            context=max((rope.context for rope in {layer.rope for layer in layers} if rope), default=self._context()),
            eps=self._eps(),
            tied_head=self.flag("tie_word_embeddings"),
            stored=_HALF_DTYPES.get(str(stored), "float32"),
        )

    def _checked_layer_types(self, usual: str, default: Sequence[str]) -> Sequence[str]:
        kinds = self.per_layer("layer_types", default)
        if others := [kind for kind in kinds if kind not in (usual, "full_attention")]:
            raise Unsupported(f"the layer type {others[0]!r} is unsupported")
        return kinds

    def _context(self) -> int:
        return self.size("max_position_embeddings", most=MAX_CONTEXT)

    def _eps(self) -> float:
        return float(checked_number("rms_norm_eps", self.get("rms_norm_eps"), float, 0, 1))

    def rope_parameters(self) -> dict[str, Any]:
        """Older configs keep `rope_theta` at the top level, and the rest under `rope_scaling`."""
        given = self.get("rope_scaling") or self.get("rope_parameters") or {}
        if not isinstance(given, dict):
            raise DraftwoodError(f"its RoPE settings must be an object, not {given!r}")
        if any(isinstance(value, dict) for value in given.values()):
            raise Unsupported("RoPE settings by layer type are unsupported")
        parameters = {
            "rope_type": given.get("type", "default"),
            "rope_theta": self._defaults["rope_theta"] if self.get("rope_theta") is None else self.get("rope_theta"),
            "partial_rotary_factor": self.get("partial_rotary_factor") or 1,
        } | given
        newer = self.get("rope_parameters")
        if isinstance(newer, dict) and newer.get("rope_theta", parameters["rope_theta"]) != parameters["rope_theta"]:
            raise DraftwoodError(
                "its rope_scaling hides the rope_theta in rope_parameters. Merge the two into the latter"
            )
        if parameters["rope_type"] in ("llama3", "yarn", "longrope"):
            key = "original_max_position_embeddings"
            parameters[key] = self.get(key) or parameters.get(key, self._context())
        return parameters
