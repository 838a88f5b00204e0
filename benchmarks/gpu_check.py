"""Checks and times the GPU path on random weights of one model's shape. It needs 24 GB of GPU memory and 18 of disk.

Random drafters are never right, so this measures what a round costs. What it would gain is shown under forced
acceptance: the model is made to accept as many draft tokens as the papers report.
`--tiny --device cpu` rehearses the same steps in seconds; its times mean nothing.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from forced_acceptance import MTP_TREE, PUBLISHED, ForcedTreeOps
from gpu_report import Report, Target
from random_models import SHAPES, tiny, write_models, write_q4_k_m
from transformers import AutoModelForCausalLM, DynamicCache

from draftwood import DraftwoodWarning, SamplingParams
from draftwood.backends.cuda.ops import SdpaOps
from draftwood.backends.torch.backend import TorchBackend
from draftwood.core.batch import ForwardBatch, SequenceSlice, pages_for
from draftwood.core.buckets import ROW_BUCKETS
from draftwood.drafters.small_lm import SmallLMDrafter
from draftwood.engine.engine import Engine
from draftwood.engine.request import Request
from draftwood.loading.loaded import LoadedModel
from draftwood.loading.options import LoadOptions
from draftwood.loading.source import ModelSource
from draftwood.methods import parse_method
from draftwood.models.config import ModelConfig
from draftwood.models.experts import MLP_PROJECTIONS, RoutedExperts
from draftwood.models.hf.masked import MaskedModel
from draftwood.models.registry import family_config, text_config
from draftwood.models.tensors import decoder_shapes
from draftwood.processing.input import InputProcessor
from draftwood.weights.source import EMBEDDING

METHODS = {
    "domino": ["plain", "chain", "dominotree", "dartree", "auto"],
    "dflash": ["chain", "ddtree:budget=64", "caddtree", "taps"],
    "eagle3": ["eagle", "cast"],
    "mtp": ["plain", "chain:depth=4", MTP_TREE, "auto"],
}
_CARD_BYTES, _LONG_CONTEXT = 24 * 2**30, 16384  # for a hybrid's memory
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


def targets(config: ModelConfig, card: str) -> dict[str, Target]:
    common = {
        "exact Q4_K_M": Target("Q4_K_M: share of requests equal to plain decoding", "at least", 1),
        "memory": Target("Q4_K_M: memory for the weights over the file", "at most", 1.1),
    }
    if config.layers[0].experts:
        return common | {
            "1 Q4_K_M": Target("Q4_K_M: 1 row over reading the weights that it uses", "at most", 2.0),
            "8 Q4_K_M": Target("Q4_K_M: 8 rows over reading the weights that they use", "at most", 2.0),
        }
    if config.mtp_layer:
        return common | {
            "1 Q4_K_M": Target("Q4_K_M: 1 row over reading the weights", "at most", 1.5),
            "16 over 1 Q4_K_M": Target("Q4_K_M: 16 rows over 1 row", "at most", 1.3),
            MTP_TREE: Target("MTP at 4 forced tokens a round, over plain", "at least", 2.7),
            "long": Target(f"GB in all, with {_LONG_CONTEXT:,} tokens on a 24 GB card", "at most", 22),
        }
    dartree_goal = next((goal for name, goal in _DARTREE_GOALS.items() if name in card), None)
    return common | {
        "exact bfloat16": Target("bfloat16: share of requests equal to plain decoding", "at least", 1),
        "1 bfloat16": Target("bfloat16: 1 row over reading the weights", "at most", 1.4),
        "1 Q4_K_M": Target("Q4_K_M: 1 row over reading the weights", "at most", 2.0),
        "64 over 1 bfloat16": Target("bfloat16: 64 rows over 1 row", "at most", 1.3),
        "16 over 1 Q4_K_M": Target("Q4_K_M: 16 rows over 1 row", "at most", 1.3),
        "prefill": Target("prefill speed over the cuBLAS path's", "at least", 0.8),
        "overhead": Target("largest share of a round outside the networks", "at most", 0.1),
        "useless domino": Target("auto with a useless drafter, over plain", "at least", 0.98),
        "dartree": Target("dartree at 9.81 forced tokens a round: tokens/s", "at least", dartree_goal),
    }


class _Itself(SmallLMDrafter):
    """A drafter that is often right, and takes no memory for weights."""

    def _load(self, checkpoint, config, target, dtype):
        return target


class Check:
    def __init__(self, folder: Path, report: Report, raw: dict, is_tiny: bool) -> None:
        self.report = report
        self.device = report.device
        self.on_gpu = self.device.type == "cuda"
        self.backend = TorchBackend(self.device, torch.float32)
        self.config = family_config(raw, "the shape")
        self.is_dense = self.config.has_static_shapes
        self.context = 20 if is_tiny else 512
        self.prefill_tokens = 64 if is_tiny else 2048
        self.long_context = 100 if is_tiny else _LONG_CONTEXT
        self.most_rows = 64 if is_tiny else 1024 if self.is_dense else 128
        self.requests = 6 if is_tiny else 200 if self.is_dense else 50
        self.repeats = 2 if is_tiny else 30
        self.warm_ups = 0 if is_tiny else 2  # answers; a shape is captured the second time that it occurs
        self.paths = write_models(folder, raw, self.device) if self.is_dense else {}
        self.paths |= {"bfloat16": self.paths.get("target"), "Q4_K_M": write_q4_k_m(folder / "target.gguf", raw)}
        self.prompt = [1 + 7 * index % 250 for index in range(self.context)]
        self.plain_speed = self.most_overhead = 0.0
        self.bytes_per_second = self.bandwidth()
        self.loaded: LoadedModel | None = None

    def load(self, format: str, drafter: str = "lookup", kv_tokens: int = 16384) -> LoadedModel:
        """It stays `loaded` for the stages that follow."""
        self.loaded = None
        before = self.allocated()
        options = LoadOptions(self.paths.get(drafter, drafter), str(self.device), kv_tokens=kv_tokens)
        loaded = self.loaded = LoadedModel(ModelSource(self.paths[format]), [], options)
        backend = loaded.target.backend
        self.report.note(f"{format}: {backend.describe()}")
        if self.on_gpu:
            passed = backend.kernels == "Triton" and backend.graphs.card.large_tiles
            self.report.require(f"{format}: the Triton kernels pass the check at load", passed)
            if format == "Q4_K_M":
                caches = filter(None, [loaded.cache, getattr(loaded.drafter, "cache", None)])
                held = (
                    self.allocated() - before - sum(each.nbytes for cache in caches for each in cache.layers.values())
                )
                self.record("memory", held / self.paths[format].stat().st_size)
        return loaded

    def record(self, target: str, figure: float) -> None:
        if target in self.report.targets:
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
        """As in a round, recurrent layers first absorb the token before. The rows' tokens differ, for the experts."""
        pages, parents = range(pages_for(self.context + rows)), [(node - 1) // 2 for node in range(rows)]
        sequence = loaded.cache.new_sequence()
        sequence.skip_to(self.context)
        tokens = [(3 + 7 * row) % self.config.vocab_size for row in range(rows)]
        tree = SequenceSlice(pages, self.context, tokens, rows, parents, state=sequence.state)
        return loaded.target(ForwardBatch([tree]), loaded.cache, aux_layers).logits

    def prefill(self, loaded: LoadedModel, tokens: list[int]) -> None:
        loaded.target(ForwardBatch([SequenceSlice(range(pages_for(len(tokens))), 0, tokens, 1)]), loaded.cache)

    def weight_bytes(self, rows: int) -> int:
        """What a pass must read of the file: not the embedding, the MTP head, or the experts that no row chooses."""
        target = self.loaded.target
        unread = set() if self.config.tied_head else {EMBEDDING}
        if self.config.layers[0].experts:
            chosen, router = [], RoutedExperts.__call__

            def observed(experts, ops, x, ids, weights):
                chosen.append(set(ids[:rows].flatten().tolist()))
                return router(experts, ops, x, ids, weights)

            with patch.object(RoutedExperts, "__call__", observed):
                self.tree_pass(self.loaded, rows)  # the first pass of its size, which runs eagerly
            unread |= {
                f"model.layers.{layer}.mlp.experts.{expert}.{name}.weight"
                for layer, used in enumerate(chosen)
                for expert in set(range(self.config.layers[0].experts.count)) - used
                for name in MLP_PROJECTIONS
            }
        return sum(target.weights.read(name).data.nbytes for name in decoder_shapes(self.config).keys() - unread)

    @torch.inference_mode()
    def passes(self, format: str) -> None:
        loaded = self.load(format, "mtp" if self.config.mtp_layer else "lookup")
        target = loaded.target
        self.prefill(loaded, self.prompt)
        times = {}
        for rows in [count for count in ROW_BUCKETS[1:] if count <= self.most_rows]:
            if rows == 1 or self.config.layers[0].experts:
                read = self.weight_bytes(rows) + target.page_bytes * pages_for(self.context)
            times[rows] = self.seconds(partial(self.tree_pass, loaded, rows))
            over_floor = times[rows] * self.bytes_per_second / read
            self.report.add_row(
                f"{format}: one pass at {self.context} tokens of context",
                rows=str(rows),
                ms=f"{1e3 * times[rows]:.2f}",
                of_the_bandwidth_limit=f"{over_floor:.2f}x",
                of_1_row=f"{times[rows] / times[1]:.2f}x",
            )
            self.record(f"{rows} {format}", over_floor)
            self.record(f"{rows} over 1 {format}", times[rows] / times[1])
        for rows in (1, 64 if format == "bfloat16" else 16) if self.on_gpu else ():
            self.report.add_profile(f"{rows} rows in {format}", partial(self.tree_pass, loaded, rows))
        tokens = (self.prompt * 4)[: self.prefill_tokens]
        seconds = self.seconds(partial(self.prefill, loaded, tokens), 3)
        self.report.add_row(f"A prefill of {len(tokens)} tokens", format=format, ms=f"{1e3 * seconds:.1f}")

    @torch.inference_mode()
    def against_cublas(self, format: str) -> None:
        """The cuBLAS path is the faster of transformers and our own fallback."""
        loaded = self.loaded
        self.prefill(loaded, self.prompt)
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
        self.report.add_row(f"A prefill of {len(tokens)} tokens, against cuBLAS", **milliseconds)
        self.record("prefill", min(times["transformers"], times["fallback"]) / times["ours"])

    def exactness(self, format: str) -> None:
        """Each request alone with nothing reused, against all in batches, with trees and reused prefixes."""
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
        loaded = self.loaded
        expected = [
            self.generate(loaded.engine(parse_method("plain")), [each])[0] for each in zip(prompts, params, strict=True)
        ]
        itself = _Itself(loaded.source.checkpoint, self.config, loaded.target, "auto")
        engine = loaded.with_drafter(itself).engine(parse_method("ddtree:budget=7,depth=3"))
        engine.reuse_prefixes(64)
        found = self.generate(engine, zip(prompts, params, strict=True))
        engine.close()
        accepted = sum(each.stats.accepted for each in found)
        pairs = zip(found, expected, strict=True)
        equal = sum((ours.output, ours.logprobs) == (plain.output, plain.logprobs) for ours, plain in pairs)
        self.record(f"exact {format}", equal / len(found))
        self.report.require(f"{format}: {accepted} draft tokens were accepted", accepted > 0)
        if self.on_gpu:  # a rehearsal runs PyTorch's operations, which are not batch invariant
            what = f"{format}: {equal} of {len(found)} requests have plain decoding's tokens and log-probabilities"
            self.report.require(what, equal == len(found))

    def generate(self, engine: Engine, jobs: Iterable[tuple[list[int], SamplingParams]]) -> list[Request]:
        requests = [InputProcessor(self.loaded).generation(*job).request for job in jobs]
        for request in requests:
            engine.add(request)
        while engine.busy:
            engine.step(overlap=True).checked()
        return requests

    def long_context_memory(self, format: str) -> None:
        """Draftwood sizes itself by what is free, so a larger card has the surplus taken away first."""
        self.loaded = None
        self.allocated()
        surplus = max(0, torch.cuda.mem_get_info(self.device)[1] - _CARD_BYTES) if self.on_gpu else 0
        ballast = torch.empty(surplus, dtype=torch.uint8, device=self.device)
        engine = self.load(format, "mtp", self.long_context + 256).engine(parse_method(MTP_TREE))
        engine.reuse_prefixes(64)
        prompt = [1 + 7 * index % 250 for index in range(self.long_context)]
        params = SamplingParams(max_tokens=20, ignore_eos=True)
        [first] = self.generate(engine, [(prompt, params)])
        [second] = self.generate(engine, [(first.tokens + prompt[:20], params)])
        self.report.require("the next turn reuses a saved state", second.stats.reused_tokens >= self.long_context)
        if self.on_gpu:
            free, total = torch.cuda.mem_get_info(self.device)  # with all that PyTorch has ever needed at once
            self.record("long", (total - free - ballast.nbytes) / 1e9)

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
        backend, plain = loaded.target.backend, self.plain_speed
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
            self.record(method, reached / seconds / (1 if method == "dartree" else plain))

    def rounds(self, drafter: str) -> None:
        loaded = self.loaded if drafter == "mtp" else self.load("bfloat16", drafter, 4096)
        if not loaded.target.backend.captures_graphs:  # a rehearsal of a hybrid
            return
        graphs = loaded.target.backend.graphs
        recorder, graphs.record = graphs.record, None
        plain, *_ = self.answer(loaded, "plain")
        graphs.record = recorder
        for method in METHODS[drafter]:
            for _ in range(self.warm_ups):
                self.answer(loaded, method)
            tokens, steps, total = self.answer(loaded, method)
            self.report.require(f"graphs give eager plain decoding's tokens: {method} with {drafter}", tokens == plain)
            stages = {name: statistics.median(step.seconds[name] for step in steps) for name in steps[0].seconds}
            rows = round(statistics.median(len(step.trees[0]) for step in steps))
            overhead = max(0.0, 1 - self.bare_seconds(loaded, steps[-1], rows) / total)
            times = {name: f"{1e3 * each:.2f}" for name, each in (stages | {"in_all": total}).items()}
            cells = {"drafter": drafter, "method": method, "rows": str(rows), **times, "overhead": f"{overhead:.0%}"}
            self.report.add_row("Milliseconds per round", **cells)
            if method == "plain":
                self.plain_speed = 1 / total
            else:
                self.most_overhead = max(self.most_overhead, overhead)
                self.record("overhead", self.most_overhead)
            if method == "auto":
                self.record(f"useless {drafter}", 1 / total / self.plain_speed)
            if method in self.report.targets and self.on_gpu:
                self.profile_rounds(loaded, method)
        self.forced(loaded, drafter)
        if self.on_gpu:
            self.report.require(f"{drafter}: {graphs.captured} graphs were captured", graphs.record is not None)

    def profile_rounds(self, loaded: LoadedModel, method: str, count: int = 8) -> None:
        engine = loaded.engine(parse_method(method))
        params = SamplingParams(max_tokens=100, temperature=0, ignore_eos=True)
        engine.add(InputProcessor(loaded).generation(self.prompt, params).request)

        def rounds() -> None:
            for _ in range(count):
                engine.step(overlap=True).checked()

        rounds()
        self.report.add_profile(f"a round of {method}", rounds, count)
        engine.close()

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
        stages = [(self.passes, "Q4_K_M"), (self.exactness, "Q4_K_M")]
        if self.is_dense:
            stages += [(stage, "bfloat16") for stage in (self.passes, self.exactness, self.against_cublas)]
            stages += [(self.rounds, drafter) for drafter in ("domino", "dflash", "eagle3")]
        if self.config.mtp_layer:
            stages += [(self.rounds, "mtp"), (self.long_context_memory, "Q4_K_M")]
        for stage, argument in stages:
            name = f"{stage.__name__} of {argument}"
            if self.report.seconds > _LAST_START:
                self.report.note(f"Out of time for the {name}. A second run finds the kernels compiled.")
                continue
            try:
                stage(argument)
                self.report.note(f"The {name} ended at {self.report.seconds:.0f} s.")
            except Exception:
                self.report.note(traceback.format_exc())
                self.report.require(f"the {name} ran", False)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda", type=torch.device)
    parser.add_argument("--shape", default="Qwen3-4B", help=f"{', '.join(SHAPES)}, or such a model's config.json")
    parser.add_argument("--layers", type=int, help="fewer than the shape has, for a smaller card")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--out", default="gpu-check.json", type=Path)
    options = parser.parse_args()
    on_gpu = options.device.type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        sys.exit("error: PyTorch sees no GPU. To rehearse without one: make gpu-check OPTIONS='--tiny --device cpu'")
    raw = SHAPES.get(options.shape) or dict(text_config(json.loads(Path(options.shape).read_bytes())))
    raw = tiny(raw) if options.tiny else raw | {"num_hidden_layers": options.layers or raw["num_hidden_layers"]}
    card = torch.cuda.get_device_name(options.device) if on_gpu else ""
    report = Report(options.device, targets(family_config(raw, options.shape), card))
    report.note(f"The shape of {options.shape}, with {raw['num_hidden_layers']} layers")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The drafter .* is almost never right", DraftwoodWarning)
        warnings.showwarning = lambda message, *_: report.note(f"warning: {message}")
        os.environ |= {"DRAFTWOOD_BACKEND": "graphs", "DRAFTWOOD_CACHE": folder}
        Check(Path(folder), report, raw, options.tiny).run()
    report.finish(options.out, options.tiny)
    return int(not all(report.checks.values()))


if __name__ == "__main__":
    sys.exit(main())
