"""The text model of the Gemma 4 that has no vision or audio encoder. It has no experts and no per-layer embedding."""

from draftwood.models.families import gemma4_text

DEFAULTS = gemma4_text.DEFAULTS | {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}
layers, model = gemma4_text.layers, gemma4_text.model
