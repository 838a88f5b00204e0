"""From a conversation, with its tools and output format, to a prompt, a grammar and the format of the answer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from draftwood.core.errors import DraftwoodError
from draftwood.core.sampling import Constraint
from draftwood.text.answer_parser import AnswerFormat
from draftwood.text.conversation.marks import Render, collecting
from draftwood.text.conversation.probe import accepted_efforts, tool_support
from draftwood.text.conversation.render import chat_prompt, render_conversation
from draftwood.text.conversation.rewrites import require_tools_in, tool_options
from draftwood.text.dialects.syntax import Function
from draftwood.text.dialects.table import Dialect
from draftwood.text.efforts import THINKING_SWITCHES, effort_options, nearest_effort, needs_effort
from draftwood.text.messages import template_messages, template_tools, with_all_fields
from draftwood.text.reasoning import ReasoningFormat, Start, can_reason, reasoning_format, start_of_answer
from draftwood.text.templates.chat_template import Conversation
from draftwood.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from draftwood.text.grammars.vocabulary import Vocabulary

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

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")


@dataclass(frozen=True)
class PreparedInput:
    prompt: list[int]
    new_constraint: Callable[[], Constraint] | None = None  # one for each choice
    form: AnswerFormat | None = None  # None if the whole answer is content


def prepare_chat(
    chat: Chat, tokenizer: Tokenizer, context: int, vocabulary: Callable[[], "Vocabulary"]
) -> PreparedInput:
    """Raises `ChatError`, or `PromptTooLong`. `vocabulary` is called only if the answer needs a grammar."""
    with _as_chat_error("tools"):
        tools = [] if chat.tool_choice == "none" else template_tools(chat.tools)
    with _as_chat_error("tool_choice"):
        functions = _functions(chat, tools)
    template = tokenizer.template_source(chat.template_options)
    text, start, dialect, reasoning, render = _render(chat, tokenizer, tools)
    split = chat.split_reasoning or (dialect is not None and not reasoning.readable)
    reasons = can_reason(reasoning, template)
    may_reason = split and reasons and not _thinking_is_off(chat)
    empty = reasoning.empty_block

    # The prompt may be extended, to close the reasoning or to open a required call.
    skips_reasoning = chat.reasoning_effort == "none" and _thinking_is_off(chat)
    if start is Start.REASONING and (
        skips_reasoning or (dialect and (chat.forces_call or chat.structure) and not split)
    ):
        text, start = text + empty[empty.index(reasoning.closing) :], Start.ANSWER
    elif start is Start.TURN and skips_reasoning and reasons and "enable_thinking" not in template:
        text, start = text + empty, Start.ANSWER
    reasons_first = start is Start.REASONING or (start is Start.TURN and may_reason)
    if dialect and dialect.call_prefix and chat.forces_call and not reasons_first:
        text, start = text + dialect.call_prefix, Start.CALL
    prompt = chat_prompt(tokenizer, text, context, render, chat.messages)
    prompt.in_reasoning = start is Start.REASONING

    schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}
    parallel = chat.parallel_tool_calls and isinstance(chat.tool_choice, str)
    form = AnswerFormat(reasoning, start, split, dialect, schemas, parallel, chat.structure is not None)
    constraint = _constraint(chat, form, functions, may_reason, vocabulary)
    return PreparedInput(prompt, constraint, form if split or dialect else None)


@contextmanager
def _as_chat_error(param: str, code: str | None = None, preface: str = "") -> Iterator[None]:
    try:
        yield
    except DraftwoodError as error:
        raise ChatError(f"{preface}{error}", param, code) from error


def _functions(chat: Chat, tools: Sequence[Mapping[str, Any]]) -> list[Function]:
    """Those that the model may call, each with the schema that its arguments are held to."""
    choice, forced = chat.tool_choice, chat.forces_call
    described = [tool["function"] for tool in tools]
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
        functions.append(Function(each["name"], {"type": "object"} | given, strict, each.get("input_grammar", "")))
    return functions


def _thinking_is_off(chat: Chat) -> bool:
    """A template option wins over `reasoning_effort`."""
    options = chat.template_options
    effort = options.get("reasoning_effort", chat.reasoning_effort)
    return not next((options[name] for name in THINKING_SWITCHES if name in options), effort != "none")


def _template_options(chat: Chat, tokenizer: Tokenizer) -> dict[str, Any]:
    options: dict[str, Any] = {}
    template = tokenizer.template_source(chat.template_options)
    is_switched_on = chat.template_options.get("enable_thinking") is True
    if effort := chat.reasoning_effort or ("high" if is_switched_on and needs_effort(template) else None):
        thinking = not _thinking_is_off(chat)
        with _as_chat_error("messages"):
            accepted = reasoning_format(template).efforts or accepted_efforts(tokenizer, chat.template_options)
        level = None if effort == "none" and thinking else nearest_effort(effort, accepted, template)
        options = effort_options(level, thinking)
    options |= chat.template_options
    if chat.continue_final_message:
        options |= {"continue_final_message": True, "add_generation_prompt": False}
    return options


class _Rendered(NamedTuple):
    text: str
    start: Start
    dialect: Dialect | None  # if the model may call tools
    reasoning: ReasoningFormat
    render: Render  # for other messages, with the same tools and options


def _render(chat: Chat, tokenizer: Tokenizer, tools: list[dict[str, Any]]) -> _Rendered:
    options = _template_options(chat, tokenizer)
    with _as_chat_error("messages"):
        messages = template_messages(chat.messages)
        if chat.continue_final_message and (messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]):
            raise DraftwoodError("continue_final_message needs the last message to be the assistant's, with no calls.")
    dialect = support = None
    if tokenizer.chat_template and tools:
        with _as_chat_error("tools", _UNSUPPORTED):
            support = tool_support(tokenizer, options)
            dialect = support.require_dialect()

    def render_with(listed: list[dict[str, Any]], conversation: Conversation) -> str:
        described = tool_options(support, listed) if support else {}
        return render_conversation(tokenizer, conversation, options | described, listed, chat.forces_call)

    def render(conversation: Conversation) -> str:
        """The tools' missing fields are filled in only if the template refuses them as they are."""
        errors: list[DraftwoodError] = []
        with collecting(errors):
            return render_with(tools, conversation)
        if (filled := list(map(with_all_fields, tools))) == tools:
            raise errors[0]
        return render_with(filled, conversation)

    with _as_chat_error("messages"):
        text = render(messages)
    if support and support.variable:
        with _as_chat_error("tools"):
            require_tools_in(text, tools)
    reasoning = reasoning_format(tokenizer.template_source(options), text)
    continued = options.get("continue_final_message")
    if continued not in (None, False, True, "content"):  # the name of a field that holds reasoning
        return _Rendered(text, Start.REASONING, dialect, reasoning, render)
    start = start_of_answer(reasoning, text, messages[-1]["content"] if continued else None)
    return _Rendered(text, start, dialect, reasoning, render)


def _constraint(
    chat: Chat,
    form: AnswerFormat,
    functions: Sequence[Function],
    may_reason: bool,
    vocabulary: Callable[[], "Vocabulary"],
) -> Callable[[], Constraint] | None:
    dialect = form.dialect
    if not (chat.structure or chat.forces_call or any(each.strict for each in functions)):
        return None
    from draftwood.text.answer_grammar import AnswerGrammar  # imports llguidance, which a plain chat does not need

    vocab = vocabulary()
    if not vocab.allows_grammars:
        param = "structured_outputs" if chat.structure else "tools"
        raise ChatError("This model's tokenizer allows no grammars.", param, _UNSUPPORTED)
    if dialect and not dialect.opening and form.start is Start.CONTINUATION:  # its calls cannot follow text
        if chat.forces_call:
            raise ChatError("This model cannot call a tool in a message that it continues.", "tool_choice")
        form, dialect = replace(form, dialect=None), None
    for each in (each for each in functions if each.grammar):  # on its own first, so that an error names the tool
        with _as_chat_error("tools", "invalid_schema", f"Cannot use the grammar of the tool {each.name}. "):
            vocab.compile_lark(each.grammar)
    grammar = AnswerGrammar(vocab, form, may_reason)
    if chat.structure:
        with _as_chat_error("structured_outputs", "invalid_schema", "Cannot use structured_outputs. "):
            alone = vocab.compile_structure(chat.structure, chat.strict)
            if not dialect:
                preceded = may_reason or (form.split and (form.start is Start.REASONING or form.reasoning.channels))
                return grammar.structure(chat.structure, chat.strict) if preceded else alone.copy
    if not dialect:
        return None
    with _as_chat_error("tools", "invalid_schema", "Cannot use tools. "):
        if chat.forces_call:
            return grammar.forced_call(dialect, functions)
        if chat.structure:
            return grammar.structure(chat.structure, chat.strict, functions)
        return grammar.optional_calls(dialect, functions)
