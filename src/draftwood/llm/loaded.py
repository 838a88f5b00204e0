"""A model with everything around it, loaded and wired together."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from draftwood.backends import choose_backend
from draftwood.core.costs import Costs
from draftwood.core.drafting import Drafter, Method
from draftwood.core.errors import DraftwoodError, unknown
from draftwood.core.pages import PAGE_SIZE
from draftwood.core.params import SamplingParams, with_defaults
from draftwood.drafters.lookup import LookupDrafter
from draftwood.engine.loop import Engine
from draftwood.engine.request import Request
from draftwood.engine.scheduler import MAX_BATCH
from draftwood.llm.cost_store import machine_costs
from draftwood.llm.defaults import generation_defaults
from draftwood.llm.detokenizer import Detokenizer
from draftwood.llm.drafter_choice import DrafterChoice, cache_pages
from draftwood.llm.generation import Generation
from draftwood.llm.tokenizer import Conversation, Tokenizer
from draftwood.models.config import ModelConfig
from draftwood.models.decoder import Decoder
from draftwood.models.hub import Checkpoint

Location = str | os.PathLike[str]
log = logging.getLogger("draftwood")


class Source:
    """All of a model but its weights: quick to get, and enough to refuse bad input."""

    def __init__(self, model: Location) -> None:
        self.checkpoint = Checkpoint(model)
        self.config = ModelConfig.parse(self.checkpoint.config, self.checkpoint.name)
        self.tokenizer = Tokenizer(self.checkpoint)
        self.defaults, self.end_tokens = generation_defaults(self.checkpoint, self.tokenizer.end_token)

    def prompt(self, messages: Conversation, raw: bool, template_options: Mapping[str, Any]) -> list[int]:
        """Checked ids, through the chat template or, if `raw`, of the messages' text alone."""
        if raw:
            tokens = self.tokenizer.encode("\n".join(message["content"] for message in messages), self.config.context)
        else:
            tokens = self.tokenizer.encode_chat(messages, self.config.context, template_options)
        self.check_prompt(tokens)
        return tokens

    def check_prompt(self, prompt: Sequence[int]) -> None:
        if not prompt:
            raise DraftwoodError("The prompt is empty. Give some text.")
        if len(prompt) >= self.config.context:
            raise DraftwoodError(
                f"The prompt has {len(prompt)} tokens, and the model's context of {self.config.context} "
                "must hold the answer too. Shorten it."
            )
        self.check_tokens("The prompt", prompt)

    def check_tokens(self, where: str, tokens: Iterable[int]) -> None:
        for token in tokens:
            if not 0 <= token < self.config.vocab_size:
                raise DraftwoodError(
                    f"{where} has the token id {token}. Use ids from 0 to {self.config.vocab_size - 1}."
                )


class Loaded:
    def __init__(
        self,
        source: Source,
        methods: Iterable[Method],
        drafter: Location | Drafter = "auto",
        device: str = "auto",
        dtype: str = "auto",
        quantize: str | None = None,
        costs: Location | Costs | None = None,
    ) -> None:
        """An automatic drafter is loaded only if one of `methods` needs it."""
        if quantize not in (None, "int8"):
            raise unknown("quantize", quantize, ["int8"])
        self.source, self.tokenizer = source, source.tokenizer
        self._follow_clock = costs is None  # a table that the user gives is used as it is
        self._costs = costs if costs is None or isinstance(costs, Costs) else Costs.load(costs)
        backend = choose_backend(device, dtype, source.config.stored)
        if quantize and not backend.quantizes:
            raise DraftwoodError(
                "quantize='int8' needs the native CPU back end. Leave it out, or use the device 'cpu'."
            )
        wanted = drafter != "auto" or any(method.needs_drafter for method in methods)
        choice = DrafterChoice(drafter, source.checkpoint.name, source.tokenizer) if wanted else None
        self.target = Decoder(source.checkpoint, source.config, backend, quantize is not None)
        self.drafter: Drafter = choice.load(self.target, quantize=dtype != "float32") if choice else LookupDrafter()
        self.cache = backend.cache(
            source.config.cache, cache_pages(backend, source.config.cache, source.config.context, share=0.6)
        )
        self.context = min(source.config.context, self.cache.pool.capacity * PAGE_SIZE)
        log.info("Model: %s (%s)", self.target.name, backend.describe())
        if choice:
            log.info("Drafter: %s", self.drafter.name)

    def costs(self, refresh: bool = False) -> Costs:
        if self._costs is None or refresh:
            self._costs = machine_costs(self.target, self.drafter, self.context, refresh)
        return self._costs

    def engine(self, method: Method, max_batch: int = MAX_BATCH) -> Engine:
        """Engines share the weights and the cache."""
        drafter = self.drafter if method.needs_drafter else LookupDrafter()
        costs = self.costs() if method.needs_costs else None
        return Engine(self.target, self.cache, drafter, method, costs, max_batch, self._follow_clock)

    def check_prompt(self, prompt: Sequence[int]) -> None:
        self.source.check_prompt(prompt)
        if len(prompt) >= self.context:
            raise DraftwoodError(
                f"The prompt has {len(prompt)} tokens, and free memory allows a context of only {self.context}. "
                "Shorten it, or free some memory."
            )

    def generation(self, prompt: Sequence[int], params: SamplingParams | None, choice: int = 0) -> Generation:
        if not isinstance(params, SamplingParams | None):
            raise DraftwoodError(f"params must be a SamplingParams, not {type(params).__name__}.")
        source = self.source
        params = with_defaults(params or SamplingParams(), source.defaults)
        self.check_prompt(prompt)
        source.check_tokens("logit_bias", params.logit_bias or ())
        source.check_tokens("stop_token_ids", params.stop_token_ids or ())
        ends = {token for token in source.end_tokens if not params.ignore_eos and 0 <= token < source.config.vocab_size}
        ends.update(params.stop_token_ids or ())
        detokenizer = Detokenizer(self.tokenizer.decode, prompt, params.stop or (), params.min_tokens or 0)
        return Generation(Request(prompt, params, ends, self.context, detokenizer.push, choice), detokenizer)
