"""The default where it is hardest: python benchmarks/hard_cases.py busy | short MODEL | useless FOLDER

busy     Its speed while another process keeps one core busy, against idle.
short    Its speed, end to end, on a 20-token answer to the first 2,000 tokens of a `long` prompt.
useless  Writes a drafter with random weights, for `draftwood bench --drafter FOLDER`.
"""

import sys
import time
from pathlib import Path

import psutil
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from draftwood import LLM, SamplingParams
from draftwood.bench import load_prompts
from draftwood.methods import parse_method
from draftwood.processing.input import InputProcessor
from draftwood.text.conversation.render import encode_conversation

MODEL, DRAFTER = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"


def busy():
    llm, totals = LLM(MODEL), {"idle": [0, 0.0], "busy": [0, 0.0]}
    neighbour = psutil.Popen([sys.executable, "-c", "while True: pass"])
    try:
        for prompt in load_prompts(None):
            tokens = llm._loaded.source.file_prompt(prompt, False, None)
            for state, switch in (("idle", neighbour.suspend), ("busy", neighbour.resume)):
                switch()
                stats = llm.generate(tokens, SamplingParams(temperature=0, max_tokens=64))[0].stats
                totals[state] = [totals[state][0] + stats.tokens - 1, totals[state][1] + stats.decode_seconds]
    finally:
        neighbour.kill()
    idle, shared = (tokens / seconds for tokens, seconds in totals.values())
    print(f"idle {idle:.1f} tokens/s, with a busy neighbour {shared:.1f}: {shared / idle:.2f}x")


def short(model):
    loaded = LLM(model)._loaded
    document = load_prompts(Path("long"))[0].messages[0]["content"]
    text = loaded.tokenizer.decode(loaded.tokenizer.encode(document, loaded.context)[:2000])
    question = [{"role": "user", "content": f"{text}\n\nWhat is the text above about?"}]
    prompt = encode_conversation(loaded.tokenizer, question, loaded.context, {"enable_thinking": False})
    engines = {name: loaded.engine(parse_method(name)) for name in ("plain", "auto")}
    params, seconds = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True), dict.fromkeys(engines, 0.0)
    requests = {name: InputProcessor(loaded).generation(prompt, params).request for name in engines}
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
    cases = {"busy": busy, "short": short, "useless": useless}
    if len(sys.argv) < 2 or sys.argv[1] not in cases:
        sys.exit(__doc__)
    cases[sys.argv[1]](*sys.argv[2:])
