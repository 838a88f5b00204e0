"""Checks and times the GPU path on random weights of Qwen3-4B's shape. It needs 24 GB of GPU memory and 14 of disk.

Random drafters are never right, so this measures what a round costs. What it would gain is shown under forced
acceptance: the model is made to accept as many draft tokens as the papers report.
`--tiny --device cpu` rehearses the same steps in seconds; its times mean nothing.
"""

import argparse
import math
import os
import random
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from forced_acceptance import PUBLISHED, ForcedTreeOps
from gpu_report import Report, Target
from random_models import QWEN3_4B, TINY, write_models, write_q4_k_m
from transformers import AutoModelForCausalLM, DynamicCache

from draftwood import LLM, DraftwoodWarning, SamplingParams
from draftwood.backends.cuda.ops import SdpaOps
from draftwood.backends.torch.backend import TorchBackend
from draftwood.core.batch import ForwardBatch, SequenceSlice, pages_for
from draftwood.core.buckets import ROW_BUCKETS
from draftwood.loading.loaded import LoadedModel
from draftwood.loading.options import LoadOptions
from draftwood.loading.source import ModelSource
from draftwood.methods import parse_method
from draftwood.models.hf.masked import MaskedModel
from draftwood.models.tensors import decoder_shapes
from draftwood.processing.input import InputProcessor

METHODS = {
    "domino": ["plain", "chain", "dominotree", "dartree", "auto"],
    "dflash": ["chain", "ddtree:budget=64", "caddtree", "taps"],
    "eagle3": ["eagle", "cast"],
}
FORMATS = ("bfloat16", "Q4_K_M")
_LAST_START = 400  # seconds; no stage starts later than this, so that the check ends within 8 minutes
_DARTREE_GOALS = {"H200": 2000, "H100": 1500}
_SETTINGS = {
    "temperature": [0, 0, 0.7, 1.0],
    "top_k": [None, 20],
    "top_p": [None, 0.9],
    "repetition_penalty": [None, None, 1.2],
    "max_tokens": [6, 12, 20],
    "seed": range(1000),
}


def targets(card: str) -> dict[str, Target]:
    dartree_goal = next((goal for name, goal in _DARTREE_GOALS.items() if name in card), None)
    return {
        "exact bfloat16": Target("bfloat16: share of requests equal to plain decoding", "at least", 1),
        "exact Q4_K_M": Target("Q4_K_M: share of requests equal to plain decoding", "at least", 1),
        "one row bfloat16": Target("bfloat16: 1 row over reading the weights", "at most", 1.4),
        "one row Q4_K_M": Target("Q4_K_M: 1 row over reading the weights", "at most", 2.0),
        "rows bfloat16": Target("bfloat16: 64 rows over 1 row", "at most", 1.3),
        "rows Q4_K_M": Target("Q4_K_M: 16 rows over 1 row", "at most", 1.3),
        "prefill": Target("prefill speed over the cuBLAS path's", "at least", 0.8),
        "memory": Target("Q4_K_M: memory for the weights over the file", "at most", 1.1),
        "overhead": Target("largest share of a round outside the networks", "at most", 0.1),
        "useless": Target("auto with a useless drafter, over plain", "at least", 0.98),
        "dartree": Target("dartree at 9.81 forced tokens a round: tokens/s", "at least", dartree_goal),
    }


class Check:
    def __init__(self, folder: Path, report: Report, tiny: bool) -> None:
        self.report = report
        self.device = report.device
        self.on_gpu = self.device.type == "cuda"
        self.backend = TorchBackend(self.device, torch.float32)
        self.context = 20 if tiny else 512
        self.prefill_tokens = 64 if tiny else 2048
        self.most_rows = 64 if tiny else 1024
        self.requests = 6 if tiny else 200
        self.repeats = 2 if tiny else 30
        self.warm_ups = 0 if tiny else 2  # answers; a shape is captured the second time that it occurs
        config = TINY if tiny else QWEN3_4B
        self.paths = write_models(folder, config, self.device)
        self.paths |= {"bfloat16": self.paths["target"], "Q4_K_M": write_q4_k_m(folder / "target.gguf", config)}
        self.prompt = [1 + 7 * index % 250 for index in range(self.context)]
        self.speeds: dict[tuple[str, str], float] = {}  # tokens a second, unforced
        self.bytes_per_second = self.bandwidth()

    def load(self, drafter: str, format: str = "bfloat16") -> LoadedModel:
        options = LoadOptions(self.paths.get(drafter, drafter), str(self.device), kv_tokens=4096)
        return LoadedModel(ModelSource(self.paths[format]), [], options)

    def record(self, target: str, figure: float) -> None:
        self.report.targets[target].measured = figure

    def seconds(self, work: Callable[[], object], repeats: int = 0) -> float:
        times = []
        for _ in range(2 + (repeats or self.repeats)):  # the first two warm it up and capture it
            started = time.perf_counter()
            work()
            self.backend.synchronize()
            times.append(time.perf_counter() - started)
        return statistics.median(times[2:])

    def bandwidth(self) -> float:
        """Bytes per second: the card's stated figure where PyTorch knows it, else what a plain read achieves."""
        block = torch.ones(2**29 if self.on_gpu else 2**20, device=self.device)
        read = block.nbytes / self.seconds(block.sum)
        card = torch.cuda.get_device_properties(self.device) if self.on_gpu else None
        stated = 2e3 * getattr(card, "memory_clock_rate", 0) * getattr(card, "memory_bus_width", 0) / 8
        self.report.note(f"Memory bandwidth: {read / 1e9:.0f} GB/s read, {stated / 1e9:.0f} GB/s stated")
        return stated or read

    def allocated(self) -> int:
        self.backend.free_bytes()  # which collects earlier models
        return torch.cuda.memory_allocated(self.device) if self.on_gpu else 0

    def tree_pass(self, loaded: LoadedModel, rows: int, aux_layers: tuple[int, ...] = ()) -> torch.Tensor:
        pages, parents = range(pages_for(self.context + rows)), [(node - 1) // 2 for node in range(rows)]
        tree = SequenceSlice(pages, self.context, [3] * rows, rows, parents)
        return loaded.target(ForwardBatch([tree]), loaded.cache, aux_layers).logits

    def prefill(self, loaded: LoadedModel, tokens: list[int]) -> None:
        loaded.target(ForwardBatch([SequenceSlice(range(pages_for(len(tokens))), 0, tokens, 1)]), loaded.cache)

    @torch.inference_mode()
    def passes(self, format: str) -> None:
        before = self.allocated()
        loaded = self.load("lookup", format)
        target, graphs = loaded.target, loaded.target.backend.graphs
        self.report.note(target.backend.describe())
        weights = 2 * sum(map(math.prod, decoder_shapes(target.config).values()))
        if format == "Q4_K_M":
            weights = self.paths[format].stat().st_size
        if self.on_gpu:
            passed = graphs.pass_ops is not SdpaOps and graphs.card.large_tiles
            self.report.require(f"{format}: the Triton kernels pass the check at load", passed)
            if format == "Q4_K_M":
                cache = sum(layer.nbytes for layer in loaded.cache.layers.values())
                self.record("memory", (self.allocated() - before - cache) / weights)
        floor = (weights + target.page_bytes * pages_for(self.context)) / self.bytes_per_second
        self.prefill(loaded, self.prompt)
        times = {}
        for rows in [count for count in ROW_BUCKETS[1:] if count <= self.most_rows]:
            times[rows] = self.seconds(partial(self.tree_pass, loaded, rows))
            self.report.add_row(
                f"{format}: one pass at {self.context} tokens of context",
                rows=str(rows),
                ms=f"{1e3 * times[rows]:.2f}",
                of_the_bandwidth_limit=f"{times[rows] / floor:.2f}x",
                of_1_row=f"{times[rows] / times[1]:.2f}x",
            )
        self.record(f"one row {format}", times[1] / floor)
        self.record(f"rows {format}", times[64 if format == "bfloat16" else 16] / times[1])
        if format == "bfloat16":
            self.against_cublas(loaded)

    def against_cublas(self, loaded: LoadedModel) -> None:
        """The cuBLAS path is the faster of transformers and our own fallback."""
        target, graphs = loaded.target, loaded.target.backend.graphs
        model = AutoModelForCausalLM.from_pretrained(self.paths["target"], dtype=target.backend.dtype).to(self.device)
        theirs = MaskedModel(model, "transformers", target.config, None)  # only for its `forward`
        reference = theirs.forward([[*self.prompt, 3]], 1, DynamicCache()).logits[0].float()
        error = float((self.tree_pass(loaded, 1).float() - reference).std() / reference.std())
        self.report.require(f"logits are within {error:.4f} of their spread from those of transformers", error < 0.1)
        tokens = (self.prompt * 4)[: self.prefill_tokens]
        times = {"transformers": self.seconds(lambda: theirs.forward([tokens], 1, DynamicCache()), 5)}
        times["ours"] = self.seconds(partial(self.prefill, loaded, tokens), 5)
        graphs.forget(loaded.cache.key)
        graphs.pass_ops = SdpaOps
        times["fallback"] = self.seconds(partial(self.prefill, loaded, tokens), 5)
        milliseconds = {f"{name}_ms": f"{1e3 * seconds:.1f}" for name, seconds in times.items()}
        self.report.add_row(f"A prefill of {len(tokens)} tokens", **milliseconds)
        self.record("prefill", min(times["transformers"], times["fallback"]) / times["ours"])

    def exactness(self, format: str) -> None:
        """Each request alone with nothing reused, against all in batches, with trees and reused prefixes.

        The drafter must often be right, so it is the model itself: in 4 bits, or the same file again.
        """
        draw = random.Random(0)
        starts = [draw.choices(range(256), k=self.context) for _ in range(8)]
        prompts = [
            draw.choice(starts)[: draw.randrange(self.context)] + draw.choices(range(256), k=draw.randint(1, 40))
            for _ in range(self.requests)
        ]
        params = [
            SamplingParams(logprobs=2, ignore_eos=True, **{name: draw.choice(each) for name, each in _SETTINGS.items()})
            for _ in prompts
        ]
        load = partial(LLM, self.paths[format], device=str(self.device), kv_tokens=16384)
        with load(method="plain", prefixes=0) as llm:
            expected = [llm.generate(*each)[0] for each in zip(prompts, params, strict=True)]
        drafter = "self" if format == "bfloat16" and self.on_gpu else self.paths[format]
        with load(drafter, "ddtree:budget=7,depth=3") as llm:
            found = llm.generate(prompts, params, use_tqdm=False)
        accepted = sum(each.stats.accepted for each in found)
        equal = sum(ours == plain for ours, plain in zip(found, expected, strict=True))
        self.record(f"exact {format}", equal / len(found))
        self.report.require(f"{format}: {accepted} draft tokens were accepted", accepted > 0)
        if self.on_gpu:  # a rehearsal runs PyTorch's operations, which are not batch invariant
            what = f"{format}: {equal} of {len(found)} requests have plain decoding's tokens and log-probabilities"
            self.report.require(what, equal == len(found))

    def answer(self, loaded: LoadedModel, method: str, tokens_per_round: float = 1) -> tuple[list[int], list, float]:
        """The tokens, the rounds that count, and their seconds each. Rounds overlap as they do when serving."""
        engine = loaded.engine(parse_method(method))
        length = int(self.repeats * tokens_per_round) + 20  # max_tokens limits the last rounds' depth
        params = SamplingParams(max_tokens=length, temperature=0, ignore_eos=True)
        request = InputProcessor(loaded).generation(self.prompt, params).request
        steps, ends = [], []
        engine.add(request)
        while engine.busy:
            steps.append(engine.step(overlap=True).checked())
            ends.append(time.perf_counter())
        return request.output, steps[1 : self.repeats + 1], float(np.mean(np.diff(ends[: self.repeats + 1])))

    def forced(self, loaded: LoadedModel, drafter: str) -> None:
        backend, plain = loaded.target.backend, self.speeds["domino", "plain"]
        backend.graphs.forget(loaded.cache.key)
        backend.graphs.tree_ops = ops = ForcedTreeOps(backend.graphs.tree_ops, backend.device)
        for (own, method), published in PUBLISHED.items():
            if own != drafter:
                continue
            for _ in range(self.warm_ups + 1):
                ops.force(published)
                _, steps, seconds = self.answer(loaded, method, published)
            reached = statistics.mean(len(step.paths[0]) for step in steps)
            self.report.add_row(
                "FORCED acceptance, on random weights: tokens per round, and the speed that they would give",
                drafter=drafter,
                method=method,
                published=f"{published:.2f}",
                forced=f"{reached:.2f}",
                tokens_a_second=f"{reached / seconds:.0f}",
                over_plain=f"{reached / seconds / plain:.2f}x",
            )
            if method == "dartree":
                self.record("dartree", reached / seconds)

    def rounds(self, drafter: str) -> None:
        loaded = self.load(drafter)
        graphs = loaded.target.backend.graphs
        recorder, graphs.record = graphs.record, None
        plain, *_ = self.answer(loaded, "plain")
        graphs.record = recorder
        for method in METHODS[drafter]:
            for _ in range(self.warm_ups):
                self.answer(loaded, method)
            tokens, steps, total = self.answer(loaded, method)
            self.speeds[drafter, method] = 1 / total
            self.report.require(f"graphs give eager plain decoding's tokens: {method} with {drafter}", tokens == plain)
            stages = {name: statistics.median(step.seconds[name] for step in steps) for name in steps[0].seconds}
            rows = round(statistics.median(len(step.trees[0]) for step in steps))
            overhead = max(0.0, 1 - self.bare_seconds(loaded, steps[-1], rows) / total)
            times = {name: f"{1e3 * each:.2f}" for name, each in (stages | {"in_all": total}).items()}
            cells = {"drafter": drafter, "method": method, "rows": str(rows), **times, "overhead": f"{overhead:.0%}"}
            self.report.add_row("Milliseconds per round", **cells)
            if method != "plain":
                self.record("overhead", max(overhead, self.report.targets["overhead"].measured or 0))
        if drafter == "domino":
            self.record("useless", self.speeds["domino", "auto"] / self.speeds["domino", "plain"])
        self.forced(loaded, drafter)
        if self.on_gpu:
            self.report.require(f"{drafter}: {graphs.captured} graphs were captured", graphs.record is not None)

    def bare_seconds(self, loaded: LoadedModel, step, rows: int) -> float:
        """A round's target pass and the drafter's own passes. All else is overhead, Domino's correction included."""
        seconds = self.seconds(partial(self.tree_pass, loaded, rows, step.round.drafter.feature_layers))
        drafter, levels = loaded.drafter, step.round.draft_rows
        for count in levels[:1] if drafter.block_depth else levels:
            size = drafter.block_depth or count
            batch = ForwardBatch([SequenceSlice(range(pages_for(self.context + size)), self.context, [3] * size, size)])
            inputs = [] if drafter.block_depth else [drafter.backend.from_host(np.zeros((size, drafter.hidden_size)))]
            seconds += self.seconds(partial(drafter._draft, *inputs, batch=batch, cache=drafter.cache))
        return seconds

    def run(self) -> None:
        """The stages that give targets come first. One that fails does not stop the others."""
        stages = [(stage, format) for format in FORMATS for stage in (self.passes, self.exactness)]
        for stage, argument in [*stages, *((self.rounds, drafter) for drafter in METHODS)]:
            name = f"{stage.__name__} of {argument}"
            if self.report.seconds > _LAST_START:
                self.report.note(f"Out of time for the {name}. A second run finds the kernels compiled.")
                continue
            try:
                stage(argument)
            except Exception:
                self.report.note(traceback.format_exc())
                self.report.require(f"the {name} ran", False)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda", type=torch.device)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--out", default="gpu-check.json", type=Path)
    options = parser.parse_args()
    on_gpu = options.device.type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        sys.exit("error: PyTorch sees no GPU. To rehearse without one: make gpu-check OPTIONS='--tiny --device cpu'")
    report = Report(options.device, targets(torch.cuda.get_device_name(options.device) if on_gpu else ""))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The drafter .* is almost never right", DraftwoodWarning)
        warnings.showwarning = lambda message, *_: report.note(f"warning: {message}")
        os.environ |= {"DRAFTWOOD_BACKEND": "graphs", "DRAFTWOOD_CACHE": folder}
        Check(Path(folder), report, options.tiny).run()
    report.finish(options.out, options.tiny)
    return int(not all(report.checks.values()))


if __name__ == "__main__":
    sys.exit(main())
