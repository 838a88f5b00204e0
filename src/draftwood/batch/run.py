"""Answering a job's rows a few at a time, so that its memory does not grow with the file."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from draftwood.batch.results import Results
from draftwood.core.errors import DraftwoodError
from draftwood.core.params import SamplingParams
from draftwood.engine.driver import Driver
from draftwood.loading.loaded import LoadedModel
from draftwood.processing.input import InputProcessor
from draftwood.processing.output import Generation, OutputProcessor
from draftwood.processing.run import run_all_async
from draftwood.text.chat import Chat
from draftwood.text.prompt_files import ID_KEYS, FilePrompt, row_prompt
from draftwood.text.records import Row

# From a row and its index to its line. It raises only for what is not the row's fault, which ends the job.
Answer = Callable[[int, Row], Awaitable[dict[str, Any]]]


async def answer_rows(
    rows: Iterable[Row], results: Results, answer: Answer, in_flight: int, advance: Callable[[float], None]
) -> None:
    missing = ((index, row) for index, row in enumerate(rows) if index not in results)

    async def work() -> None:
        for index, row in missing:
            results.add(await answer(index, row))
            advance(1)

    await asyncio.gather(*(work() for _ in range(in_flight)))


@dataclass(frozen=True)
class PromptSettings:
    params: SamplingParams
    system: str | None  # for the prompts that have none
    raw: bool
    template_options: Mapping[str, Any]


class PromptAnswers:
    """For a prompt file. Each answer is what `LLM.chat` would give."""

    def __init__(self, loaded: LoadedModel, driver: Driver, settings: PromptSettings) -> None:
        self._loaded, self._driver, self._settings = loaded, driver, settings
        self._inputs = InputProcessor(loaded)
        # The free memory differs from run to run, so an answer that it cuts short must not pass for a result.
        is_short = loaded.context < (loaded.max_model_len or loaded.source.config.context)
        self._cache_limit = loaded.context if is_short else math.inf
        self._generation(row_prompt(Row("A test prompt", "Hi")))  # a fault of the settings is no row's

    async def __call__(self, index: int, row: Row) -> dict[str, Any]:
        record = row.record if isinstance(row.record, dict) else {}
        ids = {key: record[key] for key in ID_KEYS if isinstance(record.get(key), str | int)}
        return {"index": index} | ids | await self._answer(row)

    async def _answer(self, row: Row) -> dict[str, Any]:
        try:
            prompt = row_prompt(row)
        except DraftwoodError as error:
            return {"error": str(error)}
        generation = None
        try:
            generation = self._generation(prompt)
            await run_all_async(self._driver, [generation])
        except DraftwoodError as error:
            if generation and (error is not generation.request.error or generation.request.failed_in_engine):
                raise
            return {"error": f"{row.where}: {error}"}
        output = OutputProcessor(self._loaded.tokenizer, [generation]).output()
        if output.finish_reason == "length" and len(generation.request.tokens) >= self._cache_limit:
            cause = f"The answer filled the KV cache of {self._loaded.context} tokens"
            return {"error": f"{row.where}: {cause}. Give it more memory, delete this line, and repeat the command."}
        parts = {"reasoning": output.reasoning, "content": output.content} if output.content != output.text else {}
        return {"text": output.text, "finish_reason": output.finish_reason} | parts

    def _generation(self, prompt: FilePrompt) -> Generation:
        settings, messages = self._settings, prompt.messages
        if settings.system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": settings.system}, *messages]
        if settings.raw:
            tokens = self._loaded.source.prompt(messages, True, settings.template_options)
            return self._inputs.from_tokens(tokens, settings.params)[0]
        return self._inputs.from_chat(Chat(messages, template_options=settings.template_options), settings.params)[0]
