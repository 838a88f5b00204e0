"""What `--quantize int8` costs in quality: python benchmarks/int8_quality.py [PROMPTS] [MODEL]

The 16-bit model answers each prompt. Both models then read those answers, and are compared at each answer token.
"""

import sys
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

from draftwood import LLM, SamplingParams
from draftwood.bench import DEFAULT_PROMPTS
from draftwood.core.batch import ForwardBatch, SequenceSlice, pages_for
from draftwood.text.prompt_files import read_prompts


def logprobs(llm, prompt, answer):
    text = [*prompt, *answer[:-1]]
    batch = ForwardBatch([SequenceSlice(range(pages_for(len(text))), 0, text, num_logits=len(answer))])
    return log_softmax(llm._loaded.target(batch, llm._loaded.cache).logits.astype(np.float64), axis=1)


def main(prompts=DEFAULT_PROMPTS, model="HuggingFaceTB/SmolLM2-1.7B-Instruct"):
    exact, rounded = (LLM(model, method="plain", device="cpu", quantize=mode) for mode in (None, "int8"))
    texts = [exact._loaded.source.file_prompt(each, False, None) for each in read_prompts(Path(prompts))]
    divergences, agreements = [], []
    for prompt, answer in zip(texts, exact.generate(texts, SamplingParams(temperature=0, max_tokens=128)), strict=True):
        before, after = (logprobs(llm, prompt, answer.token_ids) for llm in (exact, rounded))
        divergences += (np.exp(before) * (before - after)).sum(axis=1).tolist()
        agreements += (before.argmax(axis=1) == after.argmax(axis=1)).tolist()
    print(f"{exact._loaded.target.backend.describe()}; {len(agreements)} tokens")
    print(f"KL divergence: mean {np.mean(divergences):.5f}, 99th percentile {np.percentile(divergences, 99):.4f} nats")
    print(f"Top-1 agreement: {np.mean(agreements):.2%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
