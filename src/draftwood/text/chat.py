"""From a conversation, with its tools and output format, to a prompt, a grammar and a parser for the answer.

The library and every route of the server share this.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from draftwood.core.errors import DraftwoodError
from draftwood.core.sampling import Constraint
from draftwood.text.answer_parser import AnswerFormat, AnswerParser, PlainParser, StreamParser
from draftwood.text.chat_template import Conversation
from draftwood.text.dialects.history import fit_to_template, require_tools_in
from draftwood.text.dialects.probe import tool_support
from draftwood.text.dialects.syntax import Function
from draftwood.text.dialects.table import Dialect
from draftwood.text.messages import template_messages, template_tools
from draftwood.text.reasoning import HARMONY, THINK, ReasoningFormat, Start, reasoning_format, start_of_answer
from draftwood.text.tokenizer import ChatPrompt, Tokenizer

if TYPE_CHECKING:
    from draftwood.text.vocabulary import Vocabulary

_THINKING_SWITCHES = ("enable_thinking", "thinking")  # template options
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_UNSUPPORTED = "unsupported_parameter"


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
    split_reasoning: bool = False  # if so, the reasoning is kept apart, and grammars constrain only what follows it
    structure: Mapping[str, Any] | None = None  # from `checked_structure`
    strict: bool = False  # whether a schema keyword of `structure` that cannot be enforced is an error


@dataclass(frozen=True)
class PreparedChat:
    prompt: list[int]
    new_constraint: Callable[[], Constraint] | None  # one for each choice
    shown: Collection[str]  # the special tokens that the parser must see
    new_parser: Callable[[], AnswerParser]


def prepare_chat(
    chat: Chat, tokenizer: Tokenizer, context: int, vocabulary: Callable[[], "Vocabulary"]
) -> PreparedChat:
    """Raises `ChatError`, or `PromptTooLong`. `vocabulary` is called only if the answer needs a grammar."""
    with _as_chat_error("tools"):
        tools = [] if chat.tool_choice == "none" else template_tools(chat.tools)
    with _as_chat_error("tool_choice"):
        functions = _functions(chat, tools)
    template = tokenizer.template_source(chat.template_options)
    reasoning, forced = reasoning_format(template), _is_forced(chat)
    text, start, dialect = _render(chat, tokenizer, tools, reasoning)
    # Only `<think>` tags can stay in the content; the markers of other formats are not meant to be read.
    split = chat.split_reasoning or (dialect is not None and reasoning is not THINK)
    can_reason = reasoning.opening in template or (reasoning is THINK and THINK.closing in template)
    may_reason = split and can_reason and not _thinking_is_off(chat)

    # The prompt may be extended, to close the reasoning or to open a required call.
    skips_reasoning = chat.reasoning_effort == "none" and _thinking_is_off(chat)
    if start is Start.REASONING and (skips_reasoning or (dialect and (forced or chat.structure) and not split)):
        text, start = text + reasoning.empty[reasoning.empty.index(reasoning.closing) :], Start.ANSWER
    elif start is Start.TURN and skips_reasoning and can_reason and "enable_thinking" not in template:
        text, start = text + reasoning.empty, Start.ANSWER
    reasons_first = start is Start.REASONING or (start is Start.TURN and may_reason)
    if dialect and dialect.call_prefix and forced and not reasons_first:
        text, start = text + dialect.call_prefix, Start.CALL
    prompt = ChatPrompt(tokenizer.encode(text, context, add_special_tokens=False))

    schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}
    parallel = chat.parallel_tool_calls and isinstance(chat.tool_choice, str)
    form = AnswerFormat(reasoning, start, split, dialect, schemas, parallel, chat.structure is not None)
    constraint = _constraint(chat, form, functions, may_reason, vocabulary)
    if not (split or dialect):
        return PreparedChat(prompt, constraint, (), PlainParser)
    return PreparedChat(prompt, constraint, form.special_tokens, partial(StreamParser, form))


@contextmanager
def _as_chat_error(param: str, code: str | None = None, preface: str = "") -> Iterator[None]:
    try:
        yield
    except DraftwoodError as error:
        raise ChatError(f"{preface}{error}", param, code) from error


def _is_forced(chat: Chat) -> bool:
    return chat.tool_choice not in ("auto", "none")


def _functions(chat: Chat, tools: Sequence[Mapping[str, Any]]) -> list[Function]:
    """Those that the model may call, each with the schema that its arguments are held to."""
    choice, forced, described = chat.tool_choice, _is_forced(chat), [tool["function"] for tool in tools]
    if forced and choice != "required":
        named = choice.get("function") if isinstance(choice, Mapping) else None
        if not isinstance(named, Mapping):
            raise DraftwoodError(
                "tool_choice must be 'auto', 'none', 'required' or {'type': 'function', 'function': {'name': ...}}."
            )
        described = [each for each in described if each["name"] == named.get("name")]
    if forced and not described:
        raise DraftwoodError(
            "tool_choice names a function that is not among the tools." if tools else "This tool_choice needs tools."
        )
    functions = []
    for each in described:
        strict = bool(each.get("strict"))
        given = (each.get("parameters") or {"additionalProperties": False}) if strict or forced else {}
        functions.append(Function(each["name"], {"type": "object"} | given, strict))
    return functions


def _thinking_is_off(chat: Chat) -> bool:
    """A template option wins over `reasoning_effort`."""
    options = chat.template_options
    effort = options.get("reasoning_effort", chat.reasoning_effort)
    return not next((options[name] for name in _THINKING_SWITCHES if name in options), effort != "none")


def _template_options(chat: Chat, reasoning: ReasoningFormat) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if effort := chat.reasoning_effort:
        options = dict.fromkeys(_THINKING_SWITCHES, not _thinking_is_off(chat))
        if effort != "none" or _thinking_is_off(chat):
            options["reasoning_effort"] = reasoning.lowest_effort if effort == "none" else effort
    options |= chat.template_options
    if chat.continue_final_message:
        options |= {"continue_final_message": True, "add_generation_prompt": False}
    return options


def _render(
    chat: Chat, tokenizer: Tokenizer, tools: list[dict[str, Any]], reasoning: ReasoningFormat
) -> tuple[str, Start, Dialect | None]:
    """The prompt's text, where it leaves the model, and the dialect if the model may call tools."""
    options, support = _template_options(chat, reasoning), None
    with _as_chat_error("messages"):
        messages = template_messages(chat.messages)
        if chat.continue_final_message and (messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]):
            raise DraftwoodError("continue_final_message needs the last message to be the assistant's, with no calls.")
    has_history = any("tool_calls" in each or each["role"] == "tool" for each in messages)
    if tokenizer.chat_template and (tools or has_history):
        with _as_chat_error("tools" if tools else "messages", _UNSUPPORTED):
            support = tool_support(tokenizer, options)
            support.require(offering=bool(tools))
        with _as_chat_error("messages"):
            messages, tool_options = fit_to_template(support, messages, tools, _is_forced(chat))
        options |= tool_options
    with _as_chat_error("messages"):
        text = tokenizer.render_chat(messages, options)
    if support and support.variable:
        with _as_chat_error("tools"):
            require_tools_in(text, tools)
    dialect = support.dialect if support and tools else None
    continued = options.get("continue_final_message")
    if continued not in (None, False, True, "content"):  # the name of a field that holds reasoning
        return text, Start.REASONING, dialect
    start = start_of_answer(reasoning, text, messages[-1]["content"] if continued else None)
    return text, start, dialect


def _constraint(
    chat: Chat,
    form: AnswerFormat,
    functions: Sequence[Function],
    may_reason: bool,
    vocabulary: Callable[[], "Vocabulary"],
) -> Callable[[], Constraint] | None:
    dialect, forced = form.dialect, _is_forced(chat)
    if not (chat.structure or forced or any(each.strict for each in functions)):
        return None
    from draftwood.text.answer_grammar import AnswerGrammar  # imports llguidance, which a plain chat does not need

    vocab, param = vocabulary(), "structured_outputs" if chat.structure else "tools"
    if not vocab.allows_grammars:
        raise ChatError("This model's tokenizer allows no grammars.", param, _UNSUPPORTED)
    if dialect and not dialect.opening and form.start is Start.CONTINUATION:  # its calls cannot follow text
        if forced:
            raise ChatError("This model cannot call a tool in a message that it continues.", "tool_choice")
        form, dialect = replace(form, dialect=None), None
    grammar = AnswerGrammar(vocab, form, may_reason)
    if chat.structure:
        with _as_chat_error("structured_outputs", "invalid_schema", "Cannot use structured_outputs. "):
            alone = vocab.compile_structure(chat.structure, chat.strict)
            if not dialect:
                preceded = may_reason or (form.split and (form.start is Start.REASONING or form.reasoning is HARMONY))
                return grammar.structure(chat.structure, chat.strict) if preceded else alone.copy
    if not dialect:
        return None
    with _as_chat_error("tools", "invalid_schema", "Cannot use tools. "):
        if forced:
            return grammar.forced_call(dialect, functions)
        if chat.structure:
            return grammar.structure(chat.structure, chat.strict, functions)
        return grammar.optional_calls(dialect, functions)
