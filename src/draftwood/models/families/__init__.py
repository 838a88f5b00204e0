"""The model families that run on our own back ends. Each is one file, named after its `model_type`, with:

DEFAULTS          transformers' values for the keys that a config.json leaves out, where they are not Llama's.
layers(config)    A `LayerConfig` for each layer.
GGUF_PERMUTES_QK  True if llama.cpp's converter reorders the query and key rows, which loading then undoes.
"""
