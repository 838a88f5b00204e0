"""A model with everything around it, loaded and wired together."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from draftwood.backends.base import cache_pages
from draftwood.backends.machine import using_threads
from draftwood.core.batch import MAX_BATCH, PAGE_SIZE, pages_for
from draftwood.core.errors import DraftwoodError, warn
from draftwood.costs.table import Costs, PublishedCosts, read_costs
from draftwood.drafters.base import Drafter
from draftwood.drafters.lookup import LookupDrafter
from draftwood.engine.engine import Engine
from draftwood.engine.model_runner import ModelRunner
from draftwood.engine.profiler import measure_costs
from draftwood.loading.cost_cache import machine_costs
from draftwood.loading.drafter_choice import DrafterChoice
from draftwood.loading.options import LoadOptions
from draftwood.loading.source import ModelSource
from draftwood.methods.base import Method
from draftwood.methods.plain import Plain
from draftwood.text.infill import InfillFormat

if TYPE_CHECKING:
    from draftwood.text.grammars.vocabulary import Vocabulary

log = logging.getLogger("draftwood")


class LoadedModel:
    def __init__(self, source: ModelSource, methods: Iterable[Method], options: LoadOptions, sharers: int = 1) -> None:
        """An automatic drafter is loaded only if one of `methods` needs it. `sharers` models divide the free memory."""
        options.checked()
        self.source, self.tokenizer = source, source.tokenizer
        self._live_costs = options.costs is None  # a table that the user gives is used as it is
        given = None if options.costs is None else read_costs(options.costs, source.name)
        wanted = options.drafter != "auto" or any(method.needs_drafter for method in methods)
        choice = DrafterChoice(options.drafter, source) if wanted else None
        self.max_model_len = options.max_model_len
        if (self.max_model_len or 0) > source.config.context:
            raise DraftwoodError(
                f"max_model_len is {self.max_model_len}, and the context of {source.name} is only "
                f"{source.config.context}. Lower it, or leave it out."
            )
        with using_threads(options.threads):
            self.target = source.load(options)
            self.target.checkpoint = source.checkpoint
            with self.closed_on_error():
                self._load_drafter(choice, options)
                self._make_cache(options.kv_tokens, sharers)
        self._costs = given.for_drafter(self.drafter.block_depth) if isinstance(given, PublishedCosts) else given

    @contextmanager
    def closed_on_error(self) -> Iterator[None]:
        """A traceback that someone keeps must not keep the target's workers running."""
        try:
            yield
        except BaseException:
            self.target.close()
            raise

    def _load_drafter(self, choice: DrafterChoice | None, options: LoadOptions) -> None:
        source, target = self.source, self.target
        how = target.backend.describe()
        if source.config.wrapped:
            how += ", through transformers"
        if options.tensor_parallel_size > 1:
            how += f", on each of {options.tensor_parallel_size} ranks"
        log.info("Model: %s (%s)", target.name, how)
        if source.adapter:
            log.info("Adapter: %s", source.adapter)
        if target.plain_only and choice:
            warn(f"{target.name} decodes plainly, with no speedup, because {target.plain_only}.")
        self.drafter = choice.load(target, options.dtype) if choice and not target.plain_only else LookupDrafter()

    def _make_cache(self, kv_tokens: int | None, sharers: int) -> None:
        target, backend = self.target, self.target.backend
        context = int(self.max_model_len or self.source.config.context)
        # A paused drafter holds the features of every token that it has not prefilled.
        features = PAGE_SIZE * len(self.drafter.feature_layers) * self.source.config.hidden_size
        page_bytes = target.page_bytes + features * backend.from_host(np.zeros((1, 1), np.float32)).itemsize
        share = backend.divide_memory() / sharers
        pages = pages_for(kv_tokens or 0) or cache_pages(target, page_bytes, context, share)
        if kv_tokens and (needed := pages * target.page_bytes) > (free := target.free_bytes()):
            raise DraftwoodError(
                f"A cache of {kv_tokens} tokens needs {needed / 1e9:.1f} GB and {free / 1e9:.1f} GB is free. Lower it."
            )
        self.cache = target.new_cache(pages)
        self.runner = ModelRunner(target, self.cache)
        self.context = min(context, self.cache.pool.capacity * PAGE_SIZE)
        if self.max_model_len and self.context < context:
            raise DraftwoodError(
                f"max_model_len is {context}, and the KV cache holds only {self.context} tokens. "
                "Lower it, or raise kv_tokens."
            )

    def with_drafter(self, drafter: Drafter) -> "LoadedModel":
        """The same weights and KV cache with another drafter, which gets its own cost table for this machine."""
        other = copy(self)
        other.drafter, other._costs, other._live_costs = drafter, None, True
        return other

    @cached_property
    def infill_format(self) -> InfillFormat:
        """Raises if the model cannot fill in the middle."""
        return InfillFormat(self.tokenizer)

    @cached_property
    def vocabulary(self) -> "Vocabulary":
        """Made on first use, which takes up to a second."""
        from draftwood.text.grammars.vocabulary import Vocabulary

        return Vocabulary(self.tokenizer, self.source.config.vocab_size, self.source.end_tokens)

    def require_trees(self) -> None:
        if reason := self.target.plain_only:
            raise DraftwoodError(f"{self.target.name} verifies no trees and takes no drafter, because {reason}.")

    def costs(self, refresh: bool = False) -> Costs:
        self.require_trees()
        if self._costs is None or refresh:
            context = self.source.config.context if self.max_model_len else self.context  # later runs use the table too
            measure = partial(measure_costs, self.target, self.drafter, context)
            self._costs = machine_costs(self.target, self.drafter, measure, refresh)
        return self._costs

    def engine(self, method: Method, max_batch: int = MAX_BATCH) -> Engine:
        """Engines share the weights and the cache."""
        method = Plain() if self.target.plain_only else method
        drafter = self.drafter.for_new_engine() if method.needs_drafter else LookupDrafter()
        method = method.for_models(self.target, drafter)
        costs = self.costs() if method.needs_costs else None
        return Engine(self.runner, drafter, method, costs, max_batch, self._live_costs)
