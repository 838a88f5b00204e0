"""A model with everything around it, loaded and wired together."""

import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from draftwood.backends.base import cache_pages
from draftwood.core.batch import MAX_BATCH, PAGE_SIZE, pages_for
from draftwood.core.drafting import Drafter, Method
from draftwood.core.errors import DraftwoodError, PromptTooLong, warn
from draftwood.core.params import SamplingParams, with_defaults
from draftwood.core.sampling import Constraint
from draftwood.costs.files import PublishedCosts, read_costs
from draftwood.costs.store import machine_costs
from draftwood.costs.table import Costs
from draftwood.drafters.lookup import LookupDrafter
from draftwood.engine.engine import Engine
from draftwood.engine.model_runner import ModelRunner
from draftwood.engine.profiler import measure_costs
from draftwood.engine.request import Request
from draftwood.loading.drafter_choice import DrafterChoice
from draftwood.loading.options import LoadOptions
from draftwood.loading.source import ModelSource
from draftwood.methods.plain import Plain
from draftwood.text.detokenizer import EVERY_SPECIAL_TOKEN, Detokenizer
from draftwood.text.output import Generation
from draftwood.text.tokenizer import ChatPrompt

if TYPE_CHECKING:
    from draftwood.text.vocabulary import Vocabulary

log = logging.getLogger("draftwood")


class LoadedModel:
    def __init__(self, source: ModelSource, methods: Iterable[Method], options: LoadOptions, sharers: int = 1) -> None:
        """An automatic drafter is loaded only if one of `methods` needs it. `sharers` models divide the free memory."""
        drafter, costs = options.checked().drafter, options.costs
        self.source, self.tokenizer = source, source.tokenizer
        self._live_costs = costs is None  # a table that the user gives is used as it is
        given = None if costs is None else read_costs(costs, source.name)
        wanted = drafter != "auto" or any(method.needs_drafter for method in methods)
        choice = DrafterChoice(drafter, source) if wanted else None
        self.target = source.load(options)
        with self.closed_on_error():
            self._load_drafter(choice, options)
            self._make_cache(options.kv_tokens, sharers)
        self._costs = given.for_drafter(self.drafter.block_depth) if isinstance(given, PublishedCosts) else given
        self._last_prediction: tuple[str | None, list[int]] = None, []  # the choices of a request share it

    @contextmanager
    def closed_on_error(self) -> Iterator[None]:
        """A traceback that someone keeps must not keep the target's workers running."""
        try:
            yield
        except BaseException:
            self.target.close()
            raise

    def _load_drafter(self, choice: DrafterChoice | None, options: LoadOptions) -> None:
        source, target, ranks = self.source, self.target, options.tensor_parallel_size
        how = ", through transformers" * source.config.wrapped + f", on each of {ranks} ranks" * (ranks > 1)
        log.info("Model: %s (%s)", target.name, target.backend.describe() + how)
        if source.adapter:
            log.info("Adapter: %s", source.adapter)
        if target.plain_only and choice:
            warn(f"{target.name} decodes plainly, with no speedup, because {target.plain_only}.")
        self.drafter = choice.load(target, options.dtype) if choice and not target.plain_only else LookupDrafter()

    def _make_cache(self, kv_tokens: int | None, sharers: int) -> None:
        target, backend, context = self.target, self.target.backend, self.source.config.context
        # A paused drafter holds the features of every token that it has not prefilled.
        features = PAGE_SIZE * len(self.drafter.feature_layers) * self.source.config.hidden_size
        page_bytes = target.page_bytes + features * backend.from_host(np.zeros((1, 1), np.float32)).itemsize
        pages = pages_for(kv_tokens or 0) or cache_pages(target, page_bytes, context, 0.6 / sharers)
        if kv_tokens and (needed := pages * target.page_bytes) > (free := target.free_bytes()):
            raise DraftwoodError(
                f"A cache of {kv_tokens} tokens needs {needed / 1e9:.1f} GB and {free / 1e9:.1f} GB is free. Lower it."
            )
        self.cache = target.new_cache(pages)
        self.runner = ModelRunner(target, self.cache)
        self.context = min(context, self.cache.pool.capacity * PAGE_SIZE)

    def with_drafter(self, drafter: Drafter) -> "LoadedModel":
        """The same weights and KV cache with another drafter, which gets its own cost table for this machine."""
        other = copy(self)
        other.drafter, other._costs, other._live_costs = drafter, None, True
        return other

    @cached_property
    def vocabulary(self) -> "Vocabulary":
        """Made on first use, which takes up to a second."""
        from draftwood.text.vocabulary import Vocabulary

        return Vocabulary(self.tokenizer, self.source.config.vocab_size, self.source.end_tokens)

    def require_trees(self) -> None:
        if reason := self.target.plain_only:
            raise DraftwoodError(f"{self.target.name} verifies no trees and takes no drafter, because {reason}.")

    def costs(self, refresh: bool = False) -> Costs:
        self.require_trees()
        if self._costs is None or refresh:
            self._costs = machine_costs(
                self.target, self.drafter, partial(measure_costs, self.target, self.drafter, self.context), refresh
            )
        return self._costs

    def engine(self, method: Method, max_batch: int = MAX_BATCH) -> Engine:
        """Engines share the weights and the cache."""
        method = Plain() if self.target.plain_only else method
        drafter = self.drafter.for_new_engine() if method.needs_drafter else LookupDrafter()
        method = method.for_models(self.target, drafter)
        costs = self.costs() if method.needs_costs else None
        return Engine(self.runner, drafter, method, costs, max_batch, self._live_costs)

    def check_prompt(self, prompt: Sequence[int]) -> None:
        self.source.check_prompt(prompt)
        if len(prompt) >= self.context:
            raise PromptTooLong(
                f"The prompt has {len(prompt)} tokens, and the cache allows a context of only {self.context}. "
                "Shorten it, or give the cache more memory."
            )

    def generation(
        self,
        prompt: Sequence[int],
        params: SamplingParams | None,
        choice: int = 0,
        constraint: Constraint | None = None,
        shown: Collection[str] = (),
    ) -> Generation:
        """`shown` are special tokens that the text should keep.

        `choice` and `constraint` take the place of `params.n` and `params.structured_outputs`.
        """
        source = self.source
        params = with_defaults(params or SamplingParams(), source.defaults)
        self.check_prompt(prompt)
        source.check_tokens("logit_bias", params.logit_bias or ())
        source.check_tokens("stop_token_ids", params.stop_token_ids or ())
        declared = {*source.end_tokens}
        if isinstance(prompt, ChatPrompt) and self.tokenizer.end_token is not None:
            declared.add(self.tokenizer.end_token)
        ends = {token for token in declared if not params.ignore_eos and 0 <= token < source.config.vocab_size}
        ends.update(params.stop_token_ids or ())
        detokenizer, prediction = self.detokenizer(prompt, params, shown), self._predicted_tokens(params.prediction)
        request = Request(prompt, params, ends, self.context, detokenizer.push, choice, constraint, prediction)
        return Generation(request, detokenizer)

    def detokenizer(self, prompt: Sequence[int], params: SamplingParams, shown: Collection[str] = ()) -> Detokenizer:
        params, kept = (
            with_defaults(params, self.source.defaults),
            shown if params.skip_special_tokens else EVERY_SPECIAL_TOKEN,
        )
        return Detokenizer(self.tokenizer.decode, prompt, params.stop or (), params.min_tokens or 0, kept)

    def _predicted_tokens(self, text: str | None) -> list[int]:
        if (last := self._last_prediction)[0] == text:
            return last[1]
        try:
            tokens = self.tokenizer.encode(text or "", self.context, add_special_tokens=False)
        except DraftwoodError as error:
            raise DraftwoodError(str(error).replace("The prompt", "The prediction")) from error
        self._last_prediction = last = text, [token for token in tokens if token < self.source.config.vocab_size]
        return last[1]
