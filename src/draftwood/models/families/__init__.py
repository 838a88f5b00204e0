"""The model families that run on our own back ends. Each is one file, named after its `model_type`, with:

DEFAULTS        transformers' values for the keys that a config.json leaves out, where they are not Llama's.
layers(config)  A `LayerConfig` for each layer.
model(config)   The fields of `ModelConfig` that differ from Llama's, if any do.
GGUF            A `GgufLayout`, if llama.cpp has an architecture for it.
"""
