"""Several drafters under `auto` against plain decoding, interleaved on one copy of the model."""

import argparse
import time
from collections import Counter
from pathlib import Path

from draftwood import SamplingParams
from draftwood.bench import load_prompts
from draftwood.bench.trials import BASELINE, Benchmark, BenchPrompt, summarize
from draftwood.drafters.cross_tokenizer import CrossTokenizerDrafter
from draftwood.loading.drafter_choice import DrafterChoice
from draftwood.loading.loaded import LoadedModel
from draftwood.loading.options import LoadOptions
from draftwood.loading.source import ModelSource
from draftwood.methods import parse_method


def time_calls(owner, methods, seconds, key):
    def timed(method):
        def call(*arguments, **options):
            started = time.perf_counter()
            result = method(*arguments, **options)
            seconds[key] += time.perf_counter() - started
            return result

        return call

    for name in methods:
        setattr(owner, name, timed(getattr(owner, name)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("drafters", nargs="+")
    parser.add_argument("--prompts", type=Path, help="as for `draftwood bench`")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--quantize")
    parser.add_argument("--thinking", action="store_true", help="and the model's own sampling settings; else greedy")
    options = parser.parse_args()

    source = ModelSource(options.model)
    loaded = LoadedModel(source, [], LoadOptions(quantize=options.quantize))
    engines, seconds = {BASELINE: loaded.engine(parse_method(BASELINE))}, Counter()
    for name in options.drafters:
        drafter = loaded.drafter = DrafterChoice(name, source).load(loaded.target, "auto")
        loaded._costs = None  # each drafter has a table of its own
        engines[name] = loaded.engine(parse_method("auto"))
        if isinstance(drafter, CrossTokenizerDrafter):
            time_calls(drafter, ["begin", "expand", "backlog"], seconds, (name, "all"))
            time_calls(drafter.small, ["catch_up", "top"], seconds, (name, "model"))
            small, draft_level = drafter.small, drafter.small.draft_level
            small.prefill = lambda batch, _, run=draft_level: run(batch, None)  # already timed, within `catch_up`
            time_calls(small, ["draft_level"], seconds, (name, "model"))

    prompts = [
        BenchPrompt(source.file_prompt(prompt, False, {"enable_thinking": options.thinking}), prompt.category)
        for prompt in load_prompts(options.prompts)[: options.limit]
    ]
    params = SamplingParams(max_tokens=options.max_tokens, temperature=None if options.thinking else 0, seed=0)
    trials = Benchmark(loaded, prompts, params, simulated=False).run(engines, 1, lambda _: None)
    print(loaded.target.backend.describe())
    for each in summarize(trials):
        stages = " ".join(f"{stage} {1e3 * value:.1f}" for stage, value in each.stage_seconds.items())
        print(
            f"{each.category or 'all':15} {each.method:36} {each.tokens_per_second:5.1f} tokens/s {each.speedup:.2f}x, "
            f"{each.tokens_per_round:.2f} tokens and {each.rows_per_round:.1f} rows a round; ms: {stages}"
            + " DIFFERS"
            * (not each.identical)
        )
    for name in dict.fromkeys(name for name, _ in seconds):
        total = sum(sum(trial.seconds.values()) for trial in trials if trial.method == name)
        print(f"{name}: translating takes {(seconds[name, 'all'] - seconds[name, 'model']) / total:.1%} of the time")


if __name__ == "__main__":
    main()
