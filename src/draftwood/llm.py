"""The front door."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from draftwood.core.drafting import Drafter, Method
from draftwood.core.errors import DraftwoodError, naming_prompt
from draftwood.core.params import SamplingParams
from draftwood.core.tree import Tree
from draftwood.engine.driver import Driver
from draftwood.loading.loaded import LoadedModel
from draftwood.loading.options import LoadOptions, Location
from draftwood.loading.source import ModelSource
from draftwood.methods import parse_method
from draftwood.text.chat_template import Conversation
from draftwood.text.output import Output, run_all, stream_text
from draftwood.text.tokenizer import is_token_id

if TYPE_CHECKING:
    from torch.nn import Module

Prompt = str | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model that generates faster, with the same output. Threads may share one; their requests are batched.

    Args:
        model: a hub id, a folder, a GGUF file, "org/repo:Q4_K_M", or a causal language model of transformers that is
            already loaded.
        drafter: "auto", "lookup", "self", "mtp", a draft network, or a small language model with any tokenizer.
        method: a name with optional settings, such as "auto", "plain" or "chain:depth=4".
        device: "auto", or any PyTorch device.
        dtype: "auto", "bfloat16", "float16" or "float32". The last also leaves the drafter unquantized.
        quantize: "int8" or "int4" to round the model's own weights, which does change its output.
        costs: a cost table's file, to use instead of measuring this machine.
        tokenizer: that of a loaded model.
        kv_dtype: "auto", "float16" or "float32". "auto" is "float16" for GGUF and "int4" only.
        lora: the folder or hub id of a LoRA adapter for the model.
    """

    def __init__(
        self,
        model: "Location | Module",
        drafter: Location | Drafter = "auto",
        method: str | Method = "auto",
        device: str = "auto",
        dtype: str = "auto",
        quantize: str | None = None,
        costs: Location | None = None,
        *,
        tokenizer: Any = None,
        kv_dtype: str = "auto",
        lora: Location | None = None,
    ) -> None:
        chosen = parse_method(method)
        options = LoadOptions(drafter, device, dtype, quantize, costs, kv_dtype=kv_dtype).checked()
        self._loaded = LoadedModel(ModelSource(model, tokenizer, lora), [chosen], options)
        self._driver = Driver(self._loaded.engine(chosen))

    def generate(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Output]:
        """Continue one prompt or many, each text or token ids, with no chat template. `params` may be a list."""
        many = isinstance(prompts, list | tuple) and not any(map(is_token_id, prompts[:1]))
        return self._run(prompts if many else [prompts], self._encode, params)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Output]:
        """Answer one conversation or many."""
        many = isinstance(messages, list | tuple) and any(isinstance(first, list | tuple) for first in messages[:1])
        encode = partial(self._encode_chat, options=chat_template_kwargs)
        return self._run(messages if many else [messages], encode, params)

    def stream(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Iterator[str]:
        """Yield the text for one prompt or conversation as it is accepted. Closing the iterator cancels it."""
        is_chat = isinstance(prompt, list | tuple) and any(isinstance(first, Mapping) for first in prompt[:1])
        tokens = self._encode_chat(prompt, chat_template_kwargs) if is_chat else self._encode(prompt)
        return stream_text(self._driver, self._loaded.generation(tokens, params))

    def draft(self, token_ids: Sequence[int]) -> Tree:
        """The tree that the method would verify with the last id as its root. This changes no later tree."""
        tokens = self._encode(token_ids)
        self._loaded.check_prompt(tokens)
        return self._driver.thread.call(
            partial(self._driver.engine.draft, tokens, self._loaded.context - len(tokens) - 1)
        )

    def _encode(self, prompt: object) -> list[int]:
        return self._loaded.tokenizer.encode(prompt, self._loaded.context)

    def _encode_chat(self, messages: Any, options: Mapping[str, Any] | None) -> list[int]:
        return self._loaded.tokenizer.encode_chat(messages, self._loaded.context, options)

    def _run(self, prompts: Any, encode: Callable[[Any], list[int]], params: Any) -> list[Output]:
        each = params if isinstance(params, list | tuple) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise DraftwoodError(f"Got {len(each)} params for {len(prompts)} prompts. Give one, or one for each.")
        generations = []
        for index, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
            with naming_prompt(index, len(prompts)):
                generations.append(self._loaded.generation(encode(prompt), own))
        return run_all(self._driver, generations)
