"""From a conversation, with its tools and output format, to a prompt and the means to bind and read its answer.

The library and every route of the server share this.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from draftwood.core.errors import DraftwoodError
from draftwood.core.sampling import Constraint
from draftwood.text.chat_template import Conversation
from draftwood.text.reasoning import END_THINK, THINK, opens_reasoning
from draftwood.text.tokenizer import Tokenizer
from draftwood.text.tool_calls import OPEN, ToolCallParser, parse_json
from draftwood.text.tool_format import ToolFormat

if TYPE_CHECKING:
    from draftwood.text.vocabulary import Vocabulary


class ChatError(DraftwoodError):
    """Names the field of the request that is at fault."""

    def __init__(self, message: str, param: str, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code


@dataclass(frozen=True)
class Chat:
    """Messages and tools have the shapes of OpenAI's chat completions."""

    messages: Conversation
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    template_options: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    split_reasoning: bool = False  # if so, the reasoning is kept apart, and grammars bind only what follows it
    structure: Mapping[str, Any] | None = None  # from `checked_structure`
    strict: bool = False  # whether a schema keyword of `structure` that cannot be enforced is an error


@dataclass(frozen=True)
class AnswerDelta:
    reasoning: str
    content: str
    tool_calls: list[dict[str, Any]]  # whole calls, as OpenAI streams them


class AnswerParser(Protocol):
    count: int  # of the tool calls so far

    def read(self, text: str, last: bool) -> AnswerDelta:
        """The result does not depend on how the answer is cut into pieces."""


@dataclass(frozen=True)
class PreparedChat:
    prompt: list[int]
    new_constraint: Callable[[], Constraint] | None  # one for each choice
    shown: Collection[str]  # the special tokens that the parser must see
    new_parser: Callable[[], AnswerParser]


class _Parser:
    def __init__(self, calls: Callable[[], ToolCallParser] | None) -> None:
        self._calls, self.count = calls() if calls else None, 0

    def read(self, text: str, last: bool) -> AnswerDelta:
        content, calls = self._calls.read(text, last) if self._calls else (text, [])
        self.count += len(calls)
        return AnswerDelta("", content, calls)


def _message(message: Any) -> Any:
    if not isinstance(message, Mapping):
        return message
    fields = {key: value for key, value in message.items() if value is not None}
    content = fields.get("content", "")
    fields["content"] = "\n".join(part["text"] for part in content) if isinstance(content, list) else content
    if fields.get("role") == "developer":
        fields["role"] = "system"
    if "tool_calls" in fields:
        fields["tool_calls"] = [{**call, "function": dict(call["function"])} for call in fields["tool_calls"]]
    for call in fields.get("tool_calls", ()):
        if isinstance(parsed := parse_json(call["function"].get("arguments", "{}")), dict):
            call["function"]["arguments"] = parsed
    return fields


def prepare_chat(
    chat: Chat, tokenizer: Tokenizer, context: int, vocabulary: Callable[[], "Vocabulary"]
) -> PreparedChat:
    """Errors of the conversation itself, such as `PromptTooLong`, are not `ChatError`s."""

    def compiled(param: str, make: Callable[["Vocabulary"], Any]) -> Any:
        if not vocabulary().allows_grammars:
            raise ChatError("This model's tokenizer allows no grammars.", param, "unsupported_parameter")
        try:
            return make(vocabulary())
        except DraftwoodError as error:
            raise ChatError(f"Cannot use {param}. {error}", param, "invalid_schema") from error

    forced = chat.tool_choice not in ("auto", "none")
    if forced and not chat.tools:
        raise ChatError("This tool_choice needs tools.", "tool_choice")
    tools = [] if chat.tool_choice == "none" else chat.tools
    messages, options, opening = list(map(_message, chat.messages)), dict(chat.template_options), ""
    if chat.continue_final_message:
        options |= {"continue_final_message": True, "add_generation_prompt": False}
    constraint, form = None, ToolFormat.of(tokenizer.chat_template)
    if structure := chat.structure:
        constraint = compiled("response_format", lambda each: each.compile_structure(structure, chat.strict)).copy
    if tools or any(isinstance(m, dict) and (m.get("tool_calls") or m.get("role") == "tool") for m in messages):
        if not form:
            message = "Tools need a model with a Qwen-style or SmolLM2 chat template."
            raise ChatError(message, "tools" if tools else "messages", "unsupported_parameter")
        messages, more = form.present(messages, tools, forced)
        options, opening = options | more, form.opening * forced
    prompt = tokenizer.encode_chat(messages, context, options, opening)
    if not (tools and form):
        return PreparedChat(prompt, constraint, (), partial(_Parser, None))
    from draftwood.text.constraints import TriggeredGrammar

    reasoning, functions = opens_reasoning(tokenizer, prompt), [tool["function"] for tool in tools]
    if isinstance(choice := chat.tool_choice, Mapping):
        functions = [each for each in functions if each["name"] == choice["function"]["name"]]
        if not functions:
            raise ChatError("tool_choice names a function that is not among the tools.", "tool_choice")
    if (strict := any(each.get("strict") for each in functions)) or forced:
        schema = form.schema(functions, chat.parallel_tool_calls and isinstance(choice, str), not forced)
        grammar = compiled("tools", lambda each: each.compile(schema, strict, not forced))
        constraint = grammar.copy if forced else partial(TriggeredGrammar, grammar, OPEN, vocabulary(), reasoning)
    calls = partial(ToolCallParser, forced, chat.parallel_tool_calls, reasoning)
    return PreparedChat(prompt, constraint, (THINK, END_THINK), partial(_Parser, calls))
