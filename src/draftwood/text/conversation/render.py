"""Rendering a conversation so that the model sees all of it.

Chat templates drop what they do not expect, such as a second system message. If something is missing, or the template
raises, the conversation is rewritten and tried again. That takes at most four attempts, whatever its length.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cache, partial
from typing import Any

from draftwood.core.errors import DraftwoodError
from draftwood.text.conversation.branches import branch_points
from draftwood.text.conversation.marks import Render, collecting, require_whole
from draftwood.text.conversation.probe import AFTER_FITTING, BEFORE_FITTING, needed_rewrites, tool_support
from draftwood.text.conversation.rewrites import Rewrite, ToolSupport, fit_to_template, render_text_before_calls
from draftwood.text.messages import Message, checked_messages, has_tool_history, template_messages
from draftwood.text.templates.chat_template import Conversation
from draftwood.text.tokenizer import ChatPrompt, Tokenizer
from draftwood.text.worker import checkpoint


def encode_conversation(
    tokenizer: Tokenizer, messages: Conversation, limit: int, options: Mapping[str, Any], now: datetime | None = None
) -> list[int]:
    """The prompt's ids. The messages are rewritten only if the template does not show them as they are."""
    render = partial(render_conversation, tokenizer, options=options, as_given=True, now=now)
    return chat_prompt(tokenizer, render(messages), limit, render, messages)


def chat_prompt(tokenizer: Tokenizer, text: str, limit: int, render: Render, messages: Conversation) -> ChatPrompt:
    """`text` is what `render` made of the `messages`."""
    tokens = tokenizer.encode(text, limit, add_special_tokens=False)
    prompt = ChatPrompt(tokens)
    prompt.branch_points = cache(partial(branch_points, tokenizer, render, messages, text, tokens))
    return prompt


def render_conversation(
    tokenizer: Tokenizer,
    messages: Conversation,
    options: Mapping[str, Any],
    tools: Sequence[dict[str, Any]] = (),
    forced: bool = False,
    as_given: bool = False,
    now: datetime | None = None,
) -> str:
    """The prompt's text. `forced` is whether a call is required.

    With `as_given`, the first attempt leaves the messages exactly as they are, as transformers would.
    """
    continued = bool(options.get("continue_final_message"))
    checked = [each for _, each in checked_messages(messages)]
    uses_tools = tools or any(map(has_tool_history, checked))
    is_empty = not any(each.get("content") or each.get("tool_calls") for each in checked)
    if is_empty or not tokenizer.chat_template:
        return tokenizer.render_chat(messages, options, now)  # raises, and no rewrite should hide why
    if tokenizer.system_prompt and checked[0]["role"] not in ("system", "developer"):
        messages = [{"role": "system", "content": tokenizer.system_prompt}, *messages]

    def render(conversation: Conversation) -> str:
        return tokenizer.render_chat(conversation, options, now)

    def rewritten(chosen: set[Rewrite], support: ToolSupport | None) -> list[Message]:
        conversation = template_messages(messages)
        if continued:
            conversation[-1].pop("name", None)  # the answer would go on from a text that the caller did not give
        for rewrite in filter(chosen.__contains__, BEFORE_FITTING):
            conversation = rewrite(conversation)
        if support:
            conversation = fit_to_template(support, conversation, tools, forced)
        for rewrite in filter(chosen.__contains__, AFTER_FITTING):
            conversation = rewrite(conversation)
        return conversation

    def attempts() -> Iterator[tuple[Conversation, Render]]:
        """From the smallest change to the largest."""
        if as_given:
            yield messages, render
        support = tool_support(tokenizer, options) if uses_tools else None
        if not as_given:
            yield rewritten(set(), support), render
        with_text = render_text_before_calls(support, render) if support else render
        yield rewritten(needed_rewrites(tokenizer, options), support), with_text
        every_rewrite = {*BEFORE_FITTING, *AFTER_FITTING}
        yield rewritten(every_rewrite, support), with_text
        if support:
            yield rewritten(every_rewrite, replace(support, calls=False, results=False)), render

    errors: list[DraftwoodError] = []
    previous = None
    for attempt in attempts():
        checkpoint()
        if attempt != previous:
            conversation, renderer = previous = attempt
            with collecting(errors):
                require_whole(conversation, renderer, continued, in_place=conversation is not messages)
                return renderer(conversation)
    raise errors[0]
