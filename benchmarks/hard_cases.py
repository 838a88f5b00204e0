"""The default where it is hardest: python benchmarks/hard_cases.py busy | long FILE | short FILE MODEL | useless FOLDER

busy     Its speed while another process keeps one core busy, against idle.
long     Its speedup and memory with 4,000 tokens of context, which are the start of the text in FILE.
short    Its speed, end to end, on a 20-token answer to the first 2,000 tokens of FILE.
useless  Writes a drafter with random weights, for `draftwood bench --drafter FOLDER`.
"""

import sys
import time
from pathlib import Path

import psutil
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from draftwood import LLM, SamplingParams
from draftwood.bench import DEFAULT_PROMPTS
from draftwood.bench.summary import summarize
from draftwood.bench.trials import Benchmark, BenchPrompt
from draftwood.core.batch import pages_for
from draftwood.methods import parse_method
from draftwood.text.prompt_files import read_prompts

MODEL, DRAFTER = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 4000


def busy():
    llm, totals = LLM(MODEL), {"idle": [0, 0.0], "busy": [0, 0.0]}
    neighbour = psutil.Popen([sys.executable, "-c", "while True: pass"])
    try:
        for prompt in read_prompts(DEFAULT_PROMPTS):
            tokens = llm._loaded.source.file_prompt(prompt, False, None)
            for state, switch in (("idle", neighbour.suspend), ("busy", neighbour.resume)):
                switch()
                stats = llm.generate(tokens, SamplingParams(temperature=0, max_tokens=64))[0].stats
                totals[state] = [totals[state][0] + stats.tokens - 1, totals[state][1] + stats.decode_seconds]
    finally:
        neighbour.kill()
    idle, shared = (tokens / seconds for tokens, seconds in totals.values())
    print(f"idle {idle:.1f} tokens/s, with a busy neighbour {shared:.1f}: {shared / idle:.2f}x")


def long(file):
    loaded = LLM(MODEL)._loaded
    text = loaded.tokenizer.decode(loaded.tokenizer.encode(Path(file).read_text()[:25000], loaded.context)[:CONTEXT])
    question = [{"role": "user", "content": f"{text}\n\nWhat are the main points of the text above?"}]
    prompt = loaded.tokenizer.encode_chat(question, loaded.context, None)
    engines = {name: loaded.engine(parse_method(name)) for name in ("plain", "auto")}
    params, process = SamplingParams(temperature=0, max_tokens=128, ignore_eos=True), psutil.Process()
    before = process.memory_info().rss
    trials = Benchmark(loaded, [BenchPrompt(prompt, "long")], params, simulated=False).run(engines, 1, lambda _: None)
    for summary in summarize(trials):
        print(f"{summary.method}: {summary.tokens_per_second:.1f} tokens/s, {summary.speedup:.2f}x", summary.identical)
    caches = len(engines) * pages_for(len(prompt) + params.max_tokens) * loaded.target.page_bytes
    grown = process.memory_info().rss - before
    print(f"{len(prompt)} tokens: memory grew by {grown / 1e6:.0f} MB; the model's two caches are {caches / 1e6:.0f}")


def short(file, model):
    loaded = LLM(model)._loaded
    text = loaded.tokenizer.decode(loaded.tokenizer.encode(Path(file).read_text()[:25000], loaded.context)[:2000])
    question = [{"role": "user", "content": f"{text}\n\nWhat is the text above about?"}]
    prompt = loaded.tokenizer.encode_chat(question, loaded.context, {"enable_thinking": False})
    engines = {name: loaded.engine(parse_method(name)) for name in ("plain", "auto")}
    params, seconds = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True), dict.fromkeys(engines, 0.0)
    requests = {name: loaded.generation(prompt, params).request for name in engines}
    for name, engine in engines.items():
        engine.add(requests[name])
    while busy := [name for name, engine in engines.items() if engine.busy]:
        name, started = min(busy, key=seconds.get), time.perf_counter()
        engines[name].step().checked()
        seconds[name] += time.perf_counter() - started
    plain, auto = (request.stats.decode_seconds for request in requests.values())
    print(f"{len(prompt)} tokens: {seconds['plain'] / seconds['auto']:.3f}x end to end, {plain / auto:.2f}x decoding")


def useless(folder):
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(DRAFTER)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(DRAFTER).save_pretrained(folder)


if __name__ == "__main__":
    cases = {"busy": busy, "long": long, "short": short, "useless": useless}
    if len(sys.argv) < 2 or sys.argv[1] not in cases:
        sys.exit(__doc__)
    cases[sys.argv[1]](*sys.argv[2:])
