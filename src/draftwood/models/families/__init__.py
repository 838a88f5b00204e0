"""The model families that run on our own back ends. Each is one file, named after its `model_type`, with:

DEFAULTS        transformers' values for the keys that a config.json leaves out, where they are not Llama's.
layers(config)  A `LayerConfig` for each layer.
"""
