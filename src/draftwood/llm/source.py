"""All of a model but its weights: quick to get, and enough to refuse bad input."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from draftwood.core.errors import DraftwoodError, PromptTooLong
from draftwood.llm.defaults import generation_defaults
from draftwood.llm.tokenizer import Conversation, Tokenizer
from draftwood.models.config import ModelConfig
from draftwood.models.draft_config import is_draft_network
from draftwood.models.hub import Checkpoint

Location = str | os.PathLike[str]


class Source:
    def __init__(self, model: Location) -> None:
        self.checkpoint = Checkpoint(model)
        if is_draft_network(self.checkpoint.config):
            raise DraftwoodError(f"{model} is a drafter. Give the model that it was made for, and this as the drafter.")
        self.config = ModelConfig.parse(self.checkpoint.config, self.checkpoint.name)
        self.tokenizer = Tokenizer(self.checkpoint)
        self.defaults, self.end_tokens = generation_defaults(self.checkpoint, self.tokenizer.end_token)

    def prompt(self, messages: Conversation, raw: bool, template_options: Mapping[str, Any]) -> list[int]:
        """Checked ids, through the chat template or, if `raw`, of the messages' text alone."""
        if raw:
            tokens = self.tokenizer.encode("\n".join(message["content"] for message in messages), self.config.context)
        else:
            tokens = self.tokenizer.encode_chat(messages, self.config.context, template_options)
        self.check_prompt(tokens)
        return tokens

    def check_prompt(self, prompt: Sequence[int]) -> None:
        if not prompt:
            raise DraftwoodError("The prompt is empty. Give some text.")
        if len(prompt) >= self.config.context:
            raise PromptTooLong(
                f"The prompt has {len(prompt)} tokens, and the model's context of {self.config.context} "
                "must hold the answer too. Shorten it."
            )
        self.check_tokens("The prompt", prompt)

    def check_tokens(self, where: str, tokens: Iterable[int]) -> None:
        for token in tokens:
            if not 0 <= token < self.config.vocab_size:
                raise DraftwoodError(
                    f"{where} has the token id {token}. Use ids from 0 to {self.config.vocab_size - 1}."
                )
