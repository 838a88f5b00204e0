"""A decoder's tensors under Llama's names, however its checkpoint names, nests and fuses them."""

import math
import re
from functools import partial

from draftwood.models.config import ModelConfig
from draftwood.models.layers import LayerConfig
from draftwood.models.loader import TensorShapes
from draftwood.weights.checkpoint import Checkpoint
from draftwood.weights.fp8 import apply_scales
from draftwood.weights.lora import NON_TEXT
from draftwood.weights.source import EMBEDDING, HEAD, WeightSource

MTP, MTP_LAYER = "mtp.", "mtp.layers.0"
MTP_COPIES = ("mtp.embed_tokens.weight", "mtp.lm_head.weight")  # of the model's own, which some checkpoints store again
_NESTING = re.compile(
    r"^(?:model\.(?=mtp\.)|(?:model\.)?language_model\.(?=model\.|lm_head\.)|(model\.)language_model\.)"
)


def is_mtp_head_only(checkpoint: Checkpoint) -> bool:
    """Whether it is a GGUF file that holds an MTP head without the model's layers."""
    names = checkpoint.encodings
    return "mtp.fc.weight" in names and not any(name.startswith("model.layers.") for name in names)


def has_mtp_tensors(weights: WeightSource) -> bool:
    return any(name.startswith(MTP) for name in weights.shapes)


def decoder_shapes(config: ModelConfig) -> TensorShapes:
    table = (config.vocab_size, config.hidden_size)
    shapes = {EMBEDDING: table, **config.layers[-1].final_shapes("model")}
    shapes |= config.layer_inputs.shapes() if config.layer_inputs else {}
    for prefix, layer in _layers(config).items():
        shapes |= layer.shapes(prefix)
    return shapes if config.tied_head else shapes | {HEAD: table}


def unused_tensors(weights: WeightSource, config: ModelConfig) -> tuple[str, ...]:
    """The endings of the names that a checkpoint may have beside `decoder_shapes`."""
    unused = [name for prefix, layer in _layers(config).items() for name in layer.unused(prefix)]
    mtp = [name for name in weights.shapes if config.mtp_layer and name.startswith(MTP)]
    return ("rotary_emb.inv_freq", *unused, *mtp)


def require_adaptable(checkpoint: Checkpoint, config: ModelConfig) -> None:
    _rename_adapter(checkpoint, config)
    if checkpoint.adapter:
        checkpoint.adapter.require_supported(decoder_shapes(config), config.unadaptable_modules)


def _rename_adapter(checkpoint: Checkpoint, config: ModelConfig) -> None:
    if checkpoint.adapter:
        checkpoint.adapter.weights.rename(partial(_llama_name, config))


def open_weights(checkpoint: Checkpoint, config: ModelConfig) -> WeightSource:
    """With the tensors that its adapter replaces."""
    weights = checkpoint.tensors()
    weights.rename(partial(_llama_name, config))
    if config.fp8:
        apply_scales(weights, config.fp8)
    for prefix, layer in (_layers(config) | ({MTP_LAYER: config.mtp_layer} if config.mtp_layer else {})).items():
        layer.rearrange(weights, prefix)
        _unfuse(weights, layer, prefix)
    _rename_adapter(checkpoint, config)
    if checkpoint.adapter:
        checkpoint.adapter.replace_in(weights)
    return weights


def _layers(config: ModelConfig) -> dict[str, LayerConfig]:
    return {f"model.layers.{index}": layer for index, layer in enumerate(config.layers)}


def _llama_name(config: ModelConfig, name: str) -> str | None:
    """None for a tensor of a vision or audio network."""
    for theirs, ours in config.module_names.items():
        name = f".{name}.".replace(f".{theirs}.", f".{ours}.")[1:-1]
    name = _NESTING.sub(lambda found: found[1] or "", name)
    return None if NON_TEXT.match(name.removeprefix("model.")) else name


def _same_rows(whole: tuple[int, ...], part: tuple[int, ...]) -> bool:
    return len(whole) == len(part) == 1 or whole[-1:] == part[-1:]


def _unfuse(weights: WeightSource, layer: LayerConfig, prefix: str) -> None:
    """A tensor that does not fit is left for `WeightSource.check` to refuse."""
    expected = layer.shapes(prefix)
    for stem, names in layer.fused(prefix).items():
        for name in filter(weights.shapes.__contains__, (stem, f"{stem}.weight")):
            stored = weights.shapes[name]
            if not expected.keys() >= set(names):
                continue
            parts = {each: expected[each] for each in names}
            if math.prod(stored) == sum(map(math.prod, parts.values())) and _same_rows(stored, parts[names[0]]):
                weights.split(name, parts)
    for name, shape in expected.items():  # GGUF leaves out axes of length 1, and gives some vectors two
        stored = weights.shapes.get(name, shape)
        is_vector = len(shape) == 1 and math.prod(stored) == shape[0]
        if stored != shape and (is_vector or stored == tuple(n for n in shape if n != 1)):
            weights.split(name, {name: shape})
