"""Checks and times the GPU path on random weights of Qwen3-4B's shape. It needs 24 GB of GPU memory and 11 of disk.

Random drafters are never right, so this measures what a round costs. What it would gain is shown under forced
acceptance: the model is made to accept as many draft tokens as the papers report.
`--tiny --device cpu` rehearses the same steps in seconds; its times mean nothing.
"""

import argparse
import math
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from forced_acceptance import PUBLISHED, ForcedTreeOps
from random_models import QWEN3_4B, TINY, write_models
from transformers import AutoModelForCausalLM, DynamicCache

from draftwood import DraftwoodWarning, SamplingParams
from draftwood.backends.cuda.attention import SdpaAttention
from draftwood.backends.cuda.kernel_check import kernel_error, tree_kernels_agree
from draftwood.backends.torch.backend import TorchBackend
from draftwood.cli.terminal import print_table
from draftwood.core.batch import ForwardBatch, SequenceSlice, pages_for
from draftwood.core.buckets import ROW_BUCKETS
from draftwood.loading.loaded import LoadedModel
from draftwood.loading.options import LoadOptions
from draftwood.loading.source import ModelSource
from draftwood.methods import parse_method
from draftwood.models.hf.masked import MaskedModel
from draftwood.models.tensors import decoder_shapes

METHODS = {
    "domino": ["plain", "chain", "dominotree", "dartree", "auto"],
    "dflash": ["chain", "ddtree:budget=64", "caddtree", "taps"],
    "eagle3": ["eagle", "cast"],
}


class Check:
    def __init__(self, folder: Path, device: torch.device, tiny: bool) -> None:
        self.device, self.backend, self.failures = device, TorchBackend(device, torch.float32), list[str]()
        self.context, self.repeats, self.most_rows = (20, 2, 64) if tiny else (512, 30, 1024)
        self.warm_ups = 0 if tiny else 2  # answers; a shape is captured the second time that it occurs
        self.paths = write_models(folder, TINY if tiny else QWEN3_4B, device)
        self.prompt = [1 + 7 * index % 250 for index in range(self.context)]
        self.targets: list[tuple[str, float, str, float]] = []  # a figure, its value, and "at most" or "at least" what
        self.speeds: dict[tuple[str, str], float] = {}  # tokens a second, unforced
        self.forced_rows: list[list[str]] = []

    def load(self, drafter: str) -> LoadedModel:
        source = ModelSource(self.paths["target"])
        return LoadedModel(source, [], LoadOptions(self.paths.get(drafter, drafter), str(self.device), kv_tokens=4096))

    def require(self, what: str, passed: bool) -> None:
        print(f"{'ok    ' if passed else 'FAILED'} {what}", flush=True)
        self.failures += [what] * (not passed)

    def seconds(self, work: Callable[[], object]) -> float:
        times = []
        for _ in range(2 + self.repeats):  # the first two warm it up and capture it
            started = time.perf_counter()
            work()
            self.backend.synchronize()
            times.append(time.perf_counter() - started)
        return statistics.median(times[2:])

    def bandwidth(self) -> float:
        """Bytes per second: the card's stated figure where PyTorch knows it, else what a plain read achieves."""
        block = torch.ones(2**29 if self.device.type == "cuda" else 2**20, device=self.device)
        read = block.nbytes / self.seconds(block.sum)
        card = torch.cuda.get_device_properties(self.device) if self.device.type == "cuda" else None
        stated = 2e3 * getattr(card, "memory_clock_rate", 0) * getattr(card, "memory_bus_width", 0) / 8
        print(f"Memory bandwidth: {read / 1e9:.0f} GB/s read" + f", {stated / 1e9:.0f} GB/s stated" * bool(stated))
        return stated or read

    @torch.inference_mode()
    def passes(self) -> None:
        loaded = self.load("lookup")
        target, backend, config = loaded.target, loaded.target.backend, loaded.target.config
        layer = config.layers[0]
        print(backend.describe())
        if self.device.type == "cuda":
            self.require("the Triton kernel is in use", backend.attention is not SdpaAttention)
            for context, window, rope in ((70, 0, True), (300, 0, False), (3000, 0, True), (3000, 100, True)):
                error = kernel_error(backend.attention, backend, layer.cache_spec, layer.heads, context, window, rope)
                self.require(f"the kernel is within {error:.4f} of SDPA at a context of {context}", error < 0.05)
            self.require(
                "the round's kernels agree with PyTorch", tree_kernels_agree(backend.tree_ops, backend.device, 1)
            )
        weights = sum(map(math.prod, decoder_shapes(config).values())) * backend.dtype.itemsize
        floor = (weights + target.page_bytes * pages_for(self.context)) / self.bandwidth()

        model = AutoModelForCausalLM.from_pretrained(self.paths["target"], dtype=backend.dtype).to(self.device)
        theirs, their_cache = MaskedModel(model, "transformers", config, None), DynamicCache()  # only for its `forward`
        theirs.forward([self.prompt], 1, their_cache)
        pages = range(pages_for(self.context + self.most_rows))
        target(ForwardBatch([SequenceSlice(pages, 0, self.prompt)]), loaded.cache)

        def our_pass(rows: int) -> torch.Tensor:
            tree = SequenceSlice(pages, self.context, [3] * rows, rows, [(node - 1) // 2 for node in range(rows)])
            return target(ForwardBatch([tree]), loaded.cache).logits

        def their_pass(rows: int) -> torch.Tensor:
            logits = theirs.forward(torch.full((1, rows), 3), rows, their_cache).logits[0]
            their_cache.crop(-rows)
            return logits

        reference = their_pass(1).float()
        error = float((our_pass(1).float() - reference).std() / reference.std())
        self.require(f"logits are within {error:.4f} of their spread from those of transformers", error < 0.1)
        times, table = {}, []
        for rows in [count for count in ROW_BUCKETS[1:] if count <= self.most_rows]:
            times[rows], other = (self.seconds(lambda run=run, rows=rows: run(rows)) for run in (our_pass, their_pass))
            ratios = (times[rows] / floor, times[rows] / times[1], other / times[rows])
            table.append([str(rows), f"{1e3 * times[rows]:.2f}", f"{1e3 * other:.2f}", *(f"{r:.2f}x" for r in ratios)])
        headings = ["rows", "ms", "transformers ms", "of the bandwidth limit", "of 1 row", "speedup"]
        print_table(f"One pass at {self.context} tokens of context", headings, table)
        self.targets += [("1 row over the bandwidth limit", times[1] / floor, "at most", 1.5)]
        self.targets += [("64 rows over 1 row", times[64] / times[1], "at most", 1.3)]

    def answer(self, loaded: LoadedModel, method: str, tokens_per_round: float = 1) -> tuple[list[int], list, float]:
        """The tokens, the rounds that count, and their seconds each. Rounds overlap as they do when serving."""
        engine = loaded.engine(parse_method(method))
        length = int(self.repeats * tokens_per_round) + 20  # max_tokens limits the last rounds' depth
        request = loaded.generation(
            self.prompt, SamplingParams(max_tokens=length, temperature=0, ignore_eos=True)
        ).request
        steps, ends = [], []
        engine.add(request)
        while engine.busy:
            steps.append(engine.step(overlap=True).checked())
            ends.append(time.perf_counter())
        return request.output, steps[1 : self.repeats + 1], float(np.mean(np.diff(ends[: self.repeats + 1])))

    def forced(self, loaded: LoadedModel, drafter: str) -> None:
        backend, plain = loaded.target.backend, self.speeds["domino", "plain"]
        backend.graphs.forget(loaded.cache.key)
        backend.tree_ops = ops = ForcedTreeOps(backend.tree_ops, backend.device)
        for (own, method), published in PUBLISHED.items():
            if own != drafter:
                continue
            for _ in range(self.warm_ups + 1):
                ops.force(published)
                _, steps, seconds = self.answer(loaded, method, published)
            reached = statistics.mean(len(step.paths[0]) for step in steps)
            speed = reached / seconds
            self.forced_rows.append(
                [drafter, method, f"{published:.2f}", f"{reached:.2f}", f"{speed:.0f}", f"{speed / plain:.2f}x"]
            )
            if method == "dartree":
                self.targets += [
                    ("dartree, forced: tokens a second (the target is an H200's)", speed, "at least", 1600)
                ]
                self.targets += [("dartree, forced, over plain", speed / plain, "at least", 5.5)]

    def rounds(self, drafter: str) -> list[list[str]]:
        loaded, table = self.load(drafter), []
        graphs = loaded.target.backend.graphs
        fixed = [method for method in METHODS[drafter] if not parse_method(method).needs_costs]
        recorder, graphs.record = graphs.record, None
        eager = {method: self.answer(loaded, method)[0] for method in fixed}
        graphs.record = recorder
        for method in METHODS[drafter]:
            for _ in range(self.warm_ups):
                self.answer(loaded, method)
            tokens, steps, total = self.answer(loaded, method)
            self.speeds[drafter, method] = 1 / total
            if method in eager:  # the others size their trees by timings, and a pass's size decides its rounding
                self.require(f"graphs give the eager tokens: {method} with {drafter}", tokens == eager[method])
            stages = {name: statistics.median(step.seconds[name] for step in steps) for name in steps[0].seconds}
            rows = round(statistics.median(len(step.trees[0]) for step in steps))
            overhead = max(0.0, 1 - self.bare_seconds(loaded, steps[-1], rows) / total)
            times = [f"{1e3 * each:.2f}" for each in (*stages.values(), total)]
            table.append([drafter, method, str(rows), *times, f"{overhead:.0%}"])
            self.targets += [(f"overhead of {method} with {drafter}", overhead, "at most", 0.1)] * (method != "plain")
        self.forced(loaded, drafter)
        if self.device.type == "cuda":
            self.require(f"{graphs.captured} graphs were captured, and none failed", graphs.record is not None)
        return table

    def bare_seconds(self, loaded: LoadedModel, step, rows: int) -> float:
        """A round's target pass and the drafter's own passes. All else is overhead, Domino's correction included."""
        tree = SequenceSlice(
            range(pages_for(self.context + rows)), self.context, [3] * rows, rows, [-1] + [0] * (rows - 1)
        )
        seconds = self.seconds(
            lambda: loaded.target(ForwardBatch([tree]), loaded.cache, step.round.drafter.feature_layers)
        )
        drafter, levels = loaded.drafter, step.round.draft_rows
        for count in levels[:1] if drafter.block_depth else levels:
            size = drafter.block_depth or count
            batch = ForwardBatch([SequenceSlice(range(pages_for(self.context + size)), self.context, [3] * size, size)])
            inputs = [] if drafter.block_depth else [drafter.backend.from_host(np.zeros((size, drafter.hidden_size)))]
            seconds += self.seconds(
                lambda batch=batch, inputs=inputs: drafter._draft(*inputs, batch=batch, cache=drafter.cache)
            )
        return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        sys.exit("error: PyTorch sees no GPU. To rehearse without one: make gpu-check OPTIONS='--tiny --device cpu'")
    warnings.filterwarnings("ignore", "The drafter .* is almost never right", DraftwoodWarning)
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"DRAFTWOOD_BACKEND": "static", "DRAFTWOOD_CACHE": folder}
        check = Check(Path(folder), torch.device(options.device), options.tiny)
        check.passes()
        table = [row for drafter in METHODS for row in check.rounds(drafter)]
    headings = ["drafter", "method", "rows", "draft", "build", "verify", "commit", "in all", "overhead"]
    print_table("Milliseconds per round", headings, table, text_columns=(0, 1))
    headings = ["drafter", "method", "published", "forced", "tokens/s", "over plain"]
    title = "FORCED acceptance, on random weights: tokens per round, and the speed that they would give"
    print_table(title, headings, check.forced_rows, text_columns=(0, 1))
    if options.device.startswith("cuda") and not options.tiny:
        useless = check.speeds["domino", "auto"] / check.speeds["domino", "plain"]
        check.targets += [("auto with a useless drafter, over plain", useless, "at least", 0.98)]
        rows = []
        for name, got, side, goal in check.targets:
            met = got <= goal if side == "at most" else got >= goal
            rows.append([name, f"{got:.2f}", f"{side} {goal}", "met" if met else "MISSED"])
        print_table("Targets", ["figure", "measured", "target", ""], rows)
    return int(bool(check.failures))


if __name__ == "__main__":
    sys.exit(main())
