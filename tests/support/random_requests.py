"""Seeded prompts with every kind of sampling setting."""

import random

from draftwood import SamplingParams

CHOICES = {
    "temperature": [0, 0, 0.3, 1.0, 2.0],
    "top_k": [None, 1, 5, 1000],
    "top_p": [None, 0.3, 0.9],
    "min_p": [None, 0.1],
    "repetition_penalty": [None, 0.7, 1.4],
    "presence_penalty": [None, -1, 1],
    "frequency_penalty": [None, -0.5, 0.5],
    "logit_bias": [None, {3: 4.0, 258: 2.0}],
    "min_tokens": [None, 6],
    "max_tokens": [7, 25, 60],
    "stop": [None, ["e", "ab"]],
    "stop_token_ids": [None, [17, 40]],
    "logprobs": [None, 3],
    "seed": range(1000),
}


def random_requests(seed, count):
    draw = random.Random(seed)
    prompts = [draw.choices(range(256), k=draw.choice([1, 2, 31, 32, 50, 300])) for _ in range(count)]
    return prompts, [SamplingParams(**{name: draw.choice(values) for name, values in CHOICES.items()}) for _ in prompts]


def solo(llm, prompts, params):
    return [llm.generate(prompt, each)[0] for prompt, each in zip(prompts, params, strict=True)]
