"""Where later prompts are likely to leave a conversation's prompt. Recurrent layers must have saved a state there."""

import os
from collections.abc import Sequence
from itertools import takewhile

from draftwood.core.batch import UNSTABLE_TAIL
from draftwood.core.ngrams import common_length
from draftwood.text.conversation.marks import Render, collecting
from draftwood.text.templates.chat_template import Conversation
from draftwood.text.tokenizer import Tokenizer

_ANOTHER_QUESTION = {"role": "user", "content": "\ue000"}


def branch_points(
    tokenizer: Tokenizer, render: Render, messages: Conversation, text: str, prompt: Sequence[int]
) -> list[int]:
    """In tokens: the end of the system prompt, and that of the user's last message if tool calls have followed it.

    Another conversation starts at the first. Many templates drop the reasoning after the second once the user speaks
    again.
    """

    def shared_with(other: Conversation) -> int:
        with collecting([]):
            start = os.path.commonprefix([text, render(other)])  # noqa: RUF071
            return common_length(prompt, tokenizer.encode(start, 2 * len(prompt), add_special_tokens=False))
        return 0

    systems = takewhile(lambda each: each["role"] in ("system", "developer"), messages)
    points = [shared_with([*systems, _ANOTHER_QUESTION])]
    questions = [index for index, each in enumerate(messages) if each["role"] == "user"]
    if questions and questions[-1] < len(messages) - 1:
        points.append(shared_with(messages[: questions[-1] + 1]) - UNSTABLE_TAIL)
    return points
