"""Running the target: from requests to a forward batch, and from its logits to the sampler's output."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from draftwood.backends.base import Backend, Network, Ops, Value
from draftwood.cache.kv_cache import KVCache
from draftwood.core.arrays import Activations
from draftwood.core.batch import ForwardBatch
from draftwood.core.errors import DraftwoodError
from draftwood.core.sampling import SamplerOutput
from draftwood.core.tree import Tree
from draftwood.engine.request import Request
from draftwood.models.language_model import LanguageModel

Decoding = Sequence[tuple[Request, Tree]]
Prefilling = Sequence[tuple[Request, int]]  # with the number of prompt tokens that each gets


@dataclass(frozen=True)
class RunnerOutput:
    # A row for each node of each tree, then one for each prompt that the pass has finished.
    sampled: SamplerOutput
    features: Activations | None  # a row for every token of the pass, the trees' first
    prompt_logits: dict[Request, Activations] = field(default_factory=dict)  # for `Request.score_prompt`
    prefilled: Collection[Request] = ()  # those whose prompts the pass has finished


@dataclass(frozen=True)
class _TargetNetwork:
    """The target's forward pass as a hashable key, so that all engines share its CUDA graphs."""

    model: LanguageModel
    aux_layers: tuple[int, ...]

    def __call__(self, ops: Ops) -> list[Value]:
        return self.model.network(ops, self.aux_layers)


class ModelRunner:
    """The engine and the profiler both run the target through this. It reserves and commits nothing for a request."""

    def __init__(self, model: LanguageModel, cache: KVCache) -> None:
        self.model, self.cache = model, cache

    def run(
        self,
        decoding: Decoding,
        prefilling: Prefilling,
        aux_layers: tuple[int, ...],
        top_k: int = 0,
        host_logits: bool = False,
    ) -> RunnerOutput:
        """One pass that verifies every tree and prefills every chunk. `host_logits` copies all logits to the host."""
        slices = [
            request.sequence.slice(tree.tokens.tolist(), len(tree), tree.parents.tolist()) for request, tree in decoding
        ]
        sampled = list(decoding)
        row = sum(len(tree) for _, tree in decoding)
        sampled_rows = list(range(row))
        scored = dict[Request, slice]()
        for request, rows in prefilling:
            end = request.cached + rows
            unscored = request.first_unscored
            # A prompt's last row is sampled. Earlier rows get logits only for the prompt's log-probabilities.
            num_sampled = int(end == len(request.tokens))
            num_logits = max(num_sampled, 0 if unscored is None else end - max(unscored, request.cached))
            slices.append(request.sequence.slice(request.tokens[request.cached : end], num_logits))
            if num_logits > num_sampled:
                scored[request] = slice(row, row + num_logits - num_sampled)
            row += num_logits
            if num_sampled:
                sampled.append((request, Tree.root_only(request.tokens[-1])))
                sampled_rows.append(row - 1)
        output = self.model(ForwardBatch(slices), self.cache, aux_layers)
        backend = self.model.backend
        logits = output.logits[sampled_rows] if scored else output.logits
        prompt_logits = {request: output.logits[rows] for request, rows in scored.items()}
        if host_logits:
            result = backend.sample_on_host(logits, top_k)
        else:
            result = backend.sample(
                logits, [request.sampling_metadata(tree) for request, tree in sampled], self.cache, top_k
            )
        prefilled = {request for request, _ in sampled[len(decoding) :]}
        return RunnerOutput(result, output.features, prompt_logits, prefilled)

    def network(self, aux_layers: tuple[int, ...], backend: Backend) -> Network | None:
        """The target's pass, if it can run inside one of that back end's graphs."""
        return (
            _TargetNetwork(self.model, aux_layers) if self.model.capturable and backend is self.model.backend else None
        )

    def features(self, tokens: Sequence[int], aux_layers: tuple[int, ...]) -> Activations | None:
        """The auxiliary hidden states for a text outside any request."""
        if not aux_layers:
            return None
        backend = self.model.backend
        sequence = self.cache.new_sequence()
        parts = []
        try:
            if not sequence.reserve(len(tokens)):
                raise DraftwoodError("The KV cache is full. Finish or close the other requests first.")
            while chunk := tokens[sequence.length : sequence.length + backend.prefill_rows]:
                parts.append(self.model(ForwardBatch([sequence.slice(chunk)]), self.cache, aux_layers).features)
                sequence.commit(range(len(chunk)))
            return backend.stack(parts)
        finally:
            sequence.release()
