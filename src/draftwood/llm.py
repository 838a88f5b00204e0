"""`LLM`, the library's entry point."""

import asyncio
import gc
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, Self, get_args

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from draftwood.core.errors import DraftwoodError, naming_prompt, unknown
from draftwood.core.params import SamplingParams, checked_number
from draftwood.core.tree import Tree
from draftwood.drafters.base import Drafter
from draftwood.engine.driver import Driver, closed_error
from draftwood.loading.loaded import LoadedModel
from draftwood.loading.options import LoadOptions, Location
from draftwood.loading.source import ModelSource
from draftwood.loading.tensor_parallel import run_if_worker
from draftwood.methods import parse_method
from draftwood.methods.base import Method
from draftwood.processing.input import InputProcessor
from draftwood.processing.output import Generation, Output, OutputProcessor
from draftwood.processing.run import run_all, run_all_async, stream_text, stream_text_async
from draftwood.text.chat import Chat
from draftwood.text.efforts import ReasoningEffort
from draftwood.text.templates.chat_template import Conversation
from draftwood.text.tokenizer import is_token_id

if TYPE_CHECKING:
    from torch.nn import Module

Prompt = str | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None
_Choices = list[Generation]  # of one prompt
_Prepare = Callable[[InputProcessor], list[_Choices]]
_KEPT_PREFIXES = 64


class LLM:
    """A model that generates faster, with the same output. Threads may share one; their requests are batched.

    Args:
        model: a hub id or URL, a folder, a GGUF file, "org/repo:Q4_K_M", "ollama:NAME", "lmstudio:PUBLISHER/NAME", or a
            causal language model of transformers that is already loaded.
        drafter: "auto", "lookup", "self", "mtp", a draft network, or a small language model with any tokenizer.
        method: a name with optional settings, such as "auto", "plain" or "chain:depth=4".
        device: "auto", or any PyTorch device.
        dtype: "auto", "bfloat16", "float16" or "float32". The last also leaves the drafter unquantized.
        quantize: "int8" or "int4" to round the model's own weights, which does change its output.
        costs: a cost table's file, to use instead of measuring this machine.
        tokenizer: that of a loaded model.
        kv_dtype: "auto", "float16" or "float32". "auto" is "float16" for GGUF and "int4" only.
        lora: a LoRA adapter for the model: a folder, a hub id or a GGUF file.
        revision: a branch, tag or commit of the model on the hub.
        chat_template: Jinja text or a file, in place of the model's own template.
        kv_tokens: the size of the KV cache. By default it follows from the free memory.
        prefixes: how many finished sequences are kept for prefix caching; 0 turns that off. By default 64, except that
            a loaded model, whose owner may change its weights, reuses prefixes only within a batch.
        tensor_parallel_size: how many GPUs, or CPU processes, the model is split over. Under torchrun, the other
            ranks work for rank 0 inside this call, and then exit.
        max_model_len: the most tokens of a prompt and its answer together. By default, the model's context.
        threads: how many CPU threads compute. By default, one for each physical core.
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
        kv_tokens: int | None = None,
        prefixes: int | None = None,
        tensor_parallel_size: int = 1,
        revision: str | None = None,
        chat_template: Location | None = None,
        max_model_len: int | None = None,
        threads: int | None = None,
    ) -> None:
        chosen = parse_method(method)
        options = LoadOptions(
            drafter, device, dtype, quantize, costs, kv_tokens, kv_dtype, tensor_parallel_size, max_model_len, threads
        )
        run_if_worker(tensor_parallel_size)
        options.checked()
        if prefixes is not None:
            checked_number("prefixes", prefixes, int, 0, 2**20)
        source = ModelSource(model, tokenizer, lora, revision, chat_template)
        self._model: LoadedModel | None = LoadedModel(source, [chosen], options)
        with self._model.closed_on_error():
            self._driver = Driver(self._model.engine(chosen))
        if prefixes != 0:
            self._driver.engine.reuse_prefixes(prefixes or (_KEPT_PREFIXES if source.checkpoint else 0))

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: Params = None,
        *,
        sampling_params: Params = None,
        use_tqdm: bool | None = None,
    ) -> list[Output]:
        """Continue one prompt or many, each text or token ids, with no chat template. `params` may be a list."""
        return self._run(partial(_prepare_prompts, prompts, _resolve_params(params, sampling_params)), use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        *,
        sampling_params: Params = None,
        use_tqdm: bool | None = None,
        tools: Sequence[Any] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        reasoning_effort: str | None = None,
        continue_final_message: bool = False,
    ) -> list[Output]:
        """Answer one conversation or many. Tools and the last four arguments are as in OpenAI's or vLLM's API."""
        chat = _chat_settings(
            chat_template_kwargs, tools, tool_choice, parallel_tool_calls, reasoning_effort, continue_final_message
        )
        return self._run(partial(_prepare_chats, messages, chat, _resolve_params(params, sampling_params)), use_tqdm)

    def stream(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Iterator[str]:
        """Yield the text for one prompt or conversation as it is accepted. Closing the iterator cancels it."""
        return stream_text(self._driver, self._prepare_stream(prompt, params, chat_template_kwargs))

    async def agenerate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None, *, sampling_params: Params = None
    ) -> list[Output]:
        """The async form of `generate`. Cancelling the task cancels its requests."""
        return await self._run_async(partial(_prepare_prompts, prompts, _resolve_params(params, sampling_params)))

    async def achat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        *,
        sampling_params: Params = None,
        tools: Sequence[Any] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        reasoning_effort: str | None = None,
        continue_final_message: bool = False,
    ) -> list[Output]:
        """The async form of `chat`. Cancelling the task cancels its requests."""
        chat = _chat_settings(
            chat_template_kwargs, tools, tool_choice, parallel_tool_calls, reasoning_effort, continue_final_message
        )
        return await self._run_async(partial(_prepare_chats, messages, chat, _resolve_params(params, sampling_params)))

    async def astream(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncIterator[str]:
        """The async form of `stream`. Cancelling the task, or closing the iterator, cancels the request."""
        generation = await asyncio.to_thread(self._prepare_stream, prompt, params, chat_template_kwargs)
        async with aclosing(stream_text_async(self._driver, generation)) as pieces:
            async for piece in pieces:
                yield piece

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids that `generate` makes of this text, with any start token. They need not fit in the context."""
        if not isinstance(text, str):
            raise DraftwoodError(f"tokenize takes a text, not {type(text).__name__}.")
        return self._loaded.tokenizer.encode(text, sys.maxsize, add_special_tokens)

    def detokenize(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        if not (isinstance(ids, list | tuple) and all(map(is_token_id, ids))):
            raise DraftwoodError("detokenize takes a list of token ids.")
        self._loaded.source.check_tokens("The list", ids)
        return self._loaded.tokenizer.decode(list(map(int, ids)), special=not skip_special_tokens)

    def draft(self, token_ids: Sequence[int]) -> Tree:
        """The tree that the method would verify with the last id as its root. This changes no later tree."""
        loaded = self._loaded
        tokens = loaded.tokenizer.encode(token_ids, loaded.context)
        InputProcessor(loaded).check_prompt(tokens)
        return self._driver.thread.call(partial(self._driver.engine.draft, tokens, loaded.context - len(tokens) - 1))

    def close(self) -> None:
        """Free the model's memory, and end its workers. Calls that are running, and later ones, raise an error."""
        model, self._model = self._model, None
        self._driver.close()
        if model:
            model.target.close()
            del model
        gc.collect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _loaded(self) -> LoadedModel:
        if self._model is None:
            raise closed_error()
        return self._model

    def _run(self, prepare: _Prepare, use_tqdm: bool | None) -> list[Output]:
        loaded = self._loaded
        prompts = prepare(InputProcessor(loaded))
        generations = list(chain.from_iterable(prompts))
        with _progress_bar(len(generations), use_tqdm) as advance:
            run_all(self._driver, generations, advance)
        return _outputs(loaded, prompts)

    async def _run_async(self, prepare: _Prepare) -> list[Output]:
        loaded = self._loaded
        prompts = await asyncio.to_thread(prepare, InputProcessor(loaded))
        await run_all_async(self._driver, list(chain.from_iterable(prompts)))
        return await asyncio.to_thread(_outputs, loaded, prompts)

    def _prepare_stream(
        self, prompt: Any, params: SamplingParams | None, options: Mapping[str, Any] | None
    ) -> Generation:
        if getattr(params, "n", 1) != 1:
            raise DraftwoodError("A stream has one choice. Leave out n.")
        inputs = InputProcessor(self._loaded)
        if isinstance(prompt, list | tuple) and any(isinstance(first, Mapping) for first in prompt[:1]):
            return inputs.from_chat(Chat(prompt, template_options=options or {}), params)[0]
        return inputs.from_prompt(prompt, params)[0]


@contextmanager
def _progress_bar(total: int, wanted: bool | None) -> Iterator[Callable[[], None] | None]:
    """Yields what advances the bar, if there is one. By default there is, for several choices on a terminal."""
    console = Console(stderr=True)
    if not (wanted or (wanted is None and total > 1 and (console.is_terminal or console.is_jupyter))):
        yield None
        return
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, redirect_stdout=False, refresh_per_second=2) as bar:
        yield partial(bar.advance, bar.add_task("Generating", total=total))


def _outputs(loaded: LoadedModel, prompts: list[_Choices]) -> list[Output]:
    return [OutputProcessor(loaded.tokenizer, choices).output() for choices in prompts]


def _chat_settings(
    options: Any, tools: Any, tool_choice: Any, parallel: bool | None, effort: str | None, continued: bool
) -> Chat:
    """A chat with no messages yet. None stands for an argument's default, as in the server."""
    if options and not isinstance(options, Mapping):
        raise DraftwoodError("chat_template_kwargs must be a dict, such as {'enable_thinking': False}.")
    if effort is not None and effort not in get_args(ReasoningEffort):
        raise unknown("reasoning_effort", effort, get_args(ReasoningEffort))
    return Chat((), tools or (), tool_choice or "auto", parallel is None or parallel, options or {}, continued, effort)


def _resolve_params(params: Params, sampling_params: Params) -> Params:
    if params is not None and sampling_params is not None:
        raise DraftwoodError("sampling_params is another name for params. Give only one.")
    return sampling_params if params is None else params


def _prepare_prompts(prompts: Any, params: Params, inputs: InputProcessor) -> list[_Choices]:
    many = isinstance(prompts, list | tuple) and not any(map(is_token_id, prompts[:1]))
    return _prepare_each(prompts if many else [prompts], params, inputs.from_prompt)


def _prepare_chats(messages: Any, settings: Chat, params: Params, inputs: InputProcessor) -> list[_Choices]:
    many = isinstance(messages, list | tuple) and any(isinstance(first, list | tuple) for first in messages[:1])
    chats = [replace(settings, messages=each) for each in (messages if many else [messages])]
    return _prepare_each(chats, params, inputs.from_chat)


def _prepare_each(prompts: Sequence[Any], params: Any, prepare: Callable[[Any, Any], _Choices]) -> list[_Choices]:
    each = params if isinstance(params, list | tuple) else [params] * len(prompts)
    if len(each) != len(prompts):
        raise DraftwoodError(f"Got {len(each)} params for {len(prompts)} prompts. Give one, or one for each.")
    prepared = []
    for index, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
        with naming_prompt(index, len(prompts)):
            prepared.append(prepare(prompt, own))
    return prepared
