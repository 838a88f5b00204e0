"""From a conversation, with its tools and output format, to a prompt and the means to bind and read its answer.

The library and every route of the server share this.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from draftwood.core.sampling import Constraint
from draftwood.text.chat_template import Conversation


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
