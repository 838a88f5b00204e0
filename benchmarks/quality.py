"""What quantizing costs in quality: python benchmarks/quality.py MODEL [int8 | int4 | FILE.gguf] ...

The text is the first `long` prompt. It is cut as `llama-perplexity -c 512 --chunks 4 --kl-divergence` would cut it:
into chunks, of which only the second half counts. Each variant is compared with MODEL at every such token.
"""

import sys
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

from draftwood.bench import load_prompts
from draftwood.core.batch import ForwardBatch, SequenceSlice, pages_for
from draftwood.loading.loaded import LoadedModel
from draftwood.loading.options import LoadOptions
from draftwood.loading.source import ModelSource
from draftwood.weights.formats import QUANTIZED_FORMATS

CHUNK, CHUNKS = 512, 4


def logprobs(model, tokens, quantize=None):
    loaded = LoadedModel(ModelSource(model), [], LoadOptions(device="cpu", quantize=quantize))
    chunks = (tokens[start : start + CHUNK - 1] for start in range(0, CHUNK * CHUNKS, CHUNK))
    batches = (ForwardBatch([SequenceSlice(range(pages_for(CHUNK)), 0, each, CHUNK // 2 - 1)]) for each in chunks)
    logits = np.concatenate([loaded.target(batch, loaded.cache).logits for batch in batches])
    return log_softmax(logits, axis=1), loaded.target.format.bytes_per_weight


def main(model, *variants):
    text = load_prompts(Path("long"))[0].messages[0]["content"]
    tokens = ModelSource(model).tokenizer.encode(text, 2**30)
    before, _ = logprobs(model, tokens)
    print("| Weights | Bits a weight | KL divergence, nats | Same best token |")
    for variant in variants:
        after, size = logprobs(model, tokens, variant) if variant in QUANTIZED_FORMATS else logprobs(variant, tokens)
        divergence = (np.exp(before) * (before - after)).sum(axis=1, dtype=np.float64).mean()
        agreement = np.mean(before.argmax(axis=1) == after.argmax(axis=1))
        print(f"| {Path(variant).name} | {8 * size:.2f} | {divergence:.4f} | {agreement:.1%} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
