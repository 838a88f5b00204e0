"""The library's input and output processing: from a prompt or chat to generations, and from those to an `Output`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from draftwood.core.errors import DraftwoodError, warn
from draftwood.core.params import SamplingParams
from draftwood.loading.loaded import LoadedModel
from draftwood.text.answer_parser import AnswerFormat, AnswerParser, StreamParser, without_index
from draftwood.text.chat import Chat, PreparedChat, prepare_chat
from draftwood.text.dialects.probe import tool_support
from draftwood.text.messages import content_text, has_tool_calls
from draftwood.text.output import Generation, Output
from draftwood.text.reasoning import opening_reasoning


@dataclass(frozen=True)
class PendingAnswer:
    """One prompt with its `n` choices, from before they are submitted until they have finished."""

    prompt: list[int]
    params: SamplingParams
    choices: list[Generation]
    chat: PreparedChat | None = None


class Answerer:
    """Make one for each call. It caches compiled grammars, since the prompts of a call often share a schema."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._grammar = lru_cache(16)(lambda structure: loaded.vocabulary.compile_structure(json.loads(structure)))

    def prompt(self, prompt: object, params: SamplingParams | None) -> PendingAnswer:
        return self.tokens(self._loaded.tokenizer.encode(prompt, self._loaded.context), params)

    def tokens(self, prompt: list[int], params: SamplingParams | None) -> PendingAnswer:
        params = _checked(params)
        grammar = params.structured_outputs and self._grammar(json.dumps(params.structured_outputs))
        choices = [
            self._loaded.generation(prompt, params, n, grammar.copy() if grammar else None) for n in range(params.n)
        ]
        return PendingAnswer(prompt, params, choices)

    def chat(self, chat: Chat, params: SamplingParams | None) -> PendingAnswer:
        loaded, params = self._loaded, _checked(params)
        uses_tools = chat.tools or self._rewrites_calls(chat)
        if not (uses_tools or chat.reasoning_effort or chat.continue_final_message or params.structured_outputs):
            if chat.tool_choice not in ("auto", "none"):
                raise DraftwoodError("This tool_choice needs tools.")
            messages = _with_parts_joined(chat.messages)  # and otherwise as they are, whatever their roles
            return self.tokens(loaded.tokenizer.encode_chat(messages, loaded.context, chat.template_options), params)
        chat = replace(chat, structure=params.structured_outputs, split_reasoning=True)
        prepared = prepare_chat(chat, loaded.tokenizer, loaded.context, lambda: loaded.vocabulary)
        if prepared.new_constraint and params.ignore_eos:
            raise DraftwoodError("A call that is required or strict must stop at the end token. Leave out ignore_eos.")
        make = prepared.new_constraint
        choices = [loaded.generation(prepared.prompt, params, n, make() if make else None) for n in range(params.n)]
        return PendingAnswer(prepared.prompt, params, choices, prepared)

    def output(self, answer: PendingAnswer) -> Output:
        """Every choice must have finished."""
        first, *others = (self._choice(answer, each) for each in answer.choices)
        return replace(first, _other_choices=tuple(others))

    def _rewrites_calls(self, chat: Chat) -> bool:
        """Some templates drop earlier calls. A caller who hands the template its tools has taken charge of that."""
        tokenizer, options = self._loaded.tokenizer, chat.template_options
        if not (has_tool_calls(chat.messages) and tokenizer.chat_template) or options.get("tools"):
            return False
        support = tool_support(tokenizer, options)
        if not (support.dialect or support.calls):
            warn("The model's chat template leaves the tool calls out of this conversation.")
        return support.dialect is not None

    def _choice(self, answer: PendingAnswer, generation: Generation) -> Output:
        output, tokens = generation.output(), generation.request.text_tokens
        parser: AnswerParser
        if answer.chat:
            parser, shown = answer.chat.new_parser(), answer.chat.shown
        elif opening := opening_reasoning(self._loaded.tokenizer, answer.prompt, tokens):
            form = AnswerFormat(*opening, split=True)
            parser, shown = StreamParser(form), form.special_tokens
        else:
            return output
        params = replace(answer.params, skip_special_tokens=True)
        # The text is decoded again, this time with the special tokens that the parser must see.
        marked = self._loaded.detokenizer(answer.prompt, params, shown)
        any(map(marked.push, tokens))  # ends at a stop string
        marked.finish()
        parsed = parser.read(marked.text, last=True)
        calls = without_index(parsed.tool_calls)
        return replace(output, reasoning=parsed.reasoning or None, tool_calls=calls, content=parsed.content)


def _checked(params: object) -> SamplingParams:
    if not isinstance(params, SamplingParams | None):
        raise DraftwoodError(f"params must be a SamplingParams, not {type(params).__name__}.")
    return params or SamplingParams()


def _with_parts_joined(messages: Any) -> Any:
    if not isinstance(messages, list | tuple):
        return messages
    return [_joined(index, each) if isinstance(each, Mapping) else each for index, each in enumerate(messages)]


def _joined(index: int, message: Mapping[str, Any]) -> Mapping[str, Any]:
    parts = message.get("content")
    return {**message, "content": content_text(parts, index)} if isinstance(parts, list | tuple) else message
