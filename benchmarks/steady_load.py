"""Decoding with the batch kept full: python benchmarks/steady_load.py PROMPTS CONCURRENCY METHOD...

`draftwood bench` lets each batch drain. Here a finished request is replaced at once, as on a busy server, and only
rounds with a full batch are counted. The methods take turns.
"""

import sys
from pathlib import Path

from draftwood import SamplingParams
from draftwood.bench.trials import Trial
from draftwood.loading.loaded import LoadedModel
from draftwood.loading.options import LoadOptions
from draftwood.loading.source import ModelSource
from draftwood.methods import parse_method
from draftwood.text.prompt_files import read_prompts

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PARAMS = SamplingParams(max_tokens=64, temperature=0)


def main(prompts, concurrency, *names):
    source, batch = ModelSource(MODEL), int(concurrency)
    methods = {name: parse_method(name) for name in ("plain", *names)}
    loaded = LoadedModel(source, methods.values(), LoadOptions())
    runs = {name: (loaded.engine(method, batch), Trial(name, batch, [], "")) for name, method in methods.items()}
    for prompt in read_prompts(Path(prompts)):
        for engine, _ in runs.values():
            engine.add(loaded.generation(source.file_prompt(prompt, False, {}), PARAMS).request)
    while full := [
        run for run in runs.values() if len(run[0].scheduler.running) + len(run[0].scheduler.waiting) >= batch
    ]:
        engine, trial = min(full, key=lambda run: run[1].tokens)
        trial.add(engine.step(prefill_first=True), simulated=False)
    rates = {name: trial.tokens / sum(trial.seconds.values()) for name, (_, trial) in runs.items()}
    for name, rate in rates.items():
        print(f"{name:20}{rate:6.1f} tokens/s {rate / rates['plain']:6.3f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
