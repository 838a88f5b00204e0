"""Phi-4-multimodal as transformers stores it. Its text model is Phi-3's."""

from draftwood.models.families import phi3

DEFAULTS = phi3.DEFAULTS | {"vocab_size": 200064, "num_key_value_heads": 8, "max_position_embeddings": 131072}
layers = phi3.layers
