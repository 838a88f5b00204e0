"""The installed Draftwood against an earlier commit of it, on the native back end. Run it in the clone.

outputs  Tokens and log-probabilities must be the same bit for bit: greedy and sampled, as stored and in int8.
speed    Prefill and decode speed. Each version has a process of its own, and they take turns.
prefill  The same for prompts of --tokens tokens.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from draftwood.bench import DEFAULT_PROMPTS

# It uses the public interface alone, so that every version can run it.
WORKER = """
import dataclasses, json, sys
from draftwood import LLM, SamplingParams
for line in sys.stdin:
    task = json.loads(line)
    if "model" in task:
        llm = None
        llm = LLM(device="cpu", **task)
        print("{}", flush=True)
    else:
        prompt, params = task["prompt"], SamplingParams(**task["params"])
        chat = [{"role": "user", "content": prompt}]
        [output] = llm.chat(chat, params) if isinstance(prompt, str) else llm.generate(prompt, params)
        print(json.dumps(dataclasses.asdict(output)), flush=True)
"""
PROMPTS = [json.loads(line)["prompt"] for line in DEFAULT_PROMPTS.read_text().splitlines()]


class Version:
    def __init__(self, cache: Path, site: Path | None = None) -> None:
        environment = os.environ | {"DRAFTWOOD_CACHE": str(cache)}
        if site:  # -S keeps the import hook of an editable install from winning
            packages = [path for path in sys.path if "site-packages" in path]
            environment["PYTHONPATH"] = os.pathsep.join([str(site), *packages])
        command = [sys.executable, *["-S"] * bool(site), "-c", WORKER]
        self.process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def ask(self, **task: object) -> dict:
        print(json.dumps(task), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


def same_outputs(versions: list[Version], model: str) -> bool:
    compared = differing = 0
    for quantize in (None, "int8"):
        for version in versions:
            version.ask(model=model, drafter="lookup", method="chain", quantize=quantize)
        for index, prompt in enumerate(PROMPTS[:4]):
            params = {"max_tokens": 24, "temperature": index % 2, "seed": index, "logprobs": 5}
            old, new = (version.ask(prompt=prompt, params=params) | {"stats": None} for version in versions)
            compared, differing = compared + len(old["token_ids"]), differing + (old != new)
    print(f"{model}: {compared} tokens compared, {differing} answers differ")
    return not differing


def compare_speed(versions: list[Version], model: str, method: str, turns: int) -> None:
    for version in versions:
        version.ask(model=model, method=method)
    ratios: dict[str, list[float]] = {"prefill_seconds": [], "decode_seconds": []}
    for turn in range(turns):
        task = {"prompt": PROMPTS[turn % len(PROMPTS)], "params": {"max_tokens": 32, "temperature": 0}}
        order = 1 if (turn + turn // len(PROMPTS)) % 2 else -1
        old, new = [version.ask(**task)["stats"] for version in versions[::order]][::order]
        for stage, values in ratios.items():
            values.append(old[stage] / new[stage])
    for stage, values in ratios.items():
        low, middle, high = statistics.quantiles(values)
        name = stage.removesuffix("_seconds")
        print(f"{model}, {method}, {name}: {middle:.3f}x the earlier speed (quartiles {low:.3f} and {high:.3f})")


def compare_prefill(versions: list[Version], model: str, tokens: int, turns: int) -> None:
    for version in versions:
        version.ask(model=model, method="plain", prefixes=0)
    seconds = []
    for turn in range(turns):
        task = {"prompt": random.Random(turn).choices(range(100, 20000), k=tokens), "params": {"max_tokens": 1}}
        order = 1 if turn % 2 else -1
        seconds.append([version.ask(**task)["stats"]["prefill_seconds"] for version in versions[::order]][::order])
    old, new = (tokens / statistics.mean(each) for each in zip(*seconds, strict=True))
    print(f"{model}, {tokens} tokens: {new:.0f} against {old:.0f} tokens a second, {new / old:.2f}x in {turns} turns")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["outputs", "speed", "prefill"])
    parser.add_argument("commit")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--turns", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=512)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch, source = Path(folder), f"git+file://localhost{Path.cwd()}@{options.commit}"
        install = [sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--target", scratch / "site", source]
        subprocess.run(install, check=True)
        versions = [Version(scratch / "old", scratch / "site"), Version(scratch / "new")]
        if options.what == "outputs":
            return sum(not same_outputs(versions, model) for model in options.models)
        for model in options.models:
            if options.what == "prefill":
                compare_prefill(versions, model, options.tokens, options.turns)
            for method in ("plain", "auto") if options.what == "speed" else ():
                compare_speed(versions, model, method, options.turns)
    return 0


if __name__ == "__main__":
    sys.exit(main())
