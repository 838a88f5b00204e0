"""`InputProcessor`: from a prompt or a chat to generations that are checked and ready for the engine."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from draftwood.core.errors import DraftwoodError, PromptTooLong
from draftwood.core.params import SamplingParams, with_defaults
from draftwood.core.sampling import Constraint
from draftwood.engine.request import Request
from draftwood.loading.loaded import LoadedModel
from draftwood.processing.output import Generation
from draftwood.text.answer_parser import AnswerFormat
from draftwood.text.chat import Chat, PreparedInput, prepare_chat
from draftwood.text.conversation.probe import tool_support
from draftwood.text.conversation.render import encode_conversation
from draftwood.text.detokenizer import EVERY_SPECIAL_TOKEN, Detokenizer
from draftwood.text.messages import has_tool_calls, with_parts_joined
from draftwood.text.reasoning import ThinkingBudget
from draftwood.text.tokenizer import ChatPrompt

if TYPE_CHECKING:
    from draftwood.text.grammars.grammar import Grammar


class InputProcessor:
    """Make one for each call. It caches grammars and the prediction, which the prompts of a call often share.

    The `from_` methods take all the steps at once. The server takes them one by one, and checks its limits in between.
    """

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._grammar = lru_cache(16)(partial(_compile, loaded))
        self._predicted_tokens = lru_cache(1)(partial(_encode_prediction, loaded))

    def from_prompt(self, prompt: object, params: SamplingParams | None) -> list[Generation]:
        """The `n` choices of a text or of token ids, with no chat template."""
        return self.from_tokens(self._loaded.tokenizer.encode(prompt, self._loaded.context), params)

    def from_tokens(self, prompt: list[int], params: SamplingParams | None) -> list[Generation]:
        params = _checked(params)
        new_constraint = self.compile_structure(params.structured_outputs) if params.structured_outputs else None
        return self.generations(PreparedInput(prompt, new_constraint), params)

    def from_chat(self, chat: Chat, params: SamplingParams | None) -> list[Generation]:
        params = _checked(params)
        uses_tools = chat.tools or self._rewrites_calls(chat)
        if not (uses_tools or chat.reasoning_effort or chat.continue_final_message or params.structured_outputs):
            if chat.forces_call:
                raise DraftwoodError("This tool_choice needs tools.")
            messages = with_parts_joined(chat.messages)  # and otherwise as they are, whatever their roles
            prompt = encode_conversation(self._loaded.tokenizer, messages, self._loaded.context, chat.template_options)
            return self.from_tokens(prompt, params)
        chat = replace(chat, structure=params.structured_outputs, split_reasoning=True)
        prepared = self.prepare_chat(chat, self._loaded.context)
        if prepared.new_constraint and params.ignore_eos:
            raise DraftwoodError("A call that is required or strict must stop at the end token. Leave out ignore_eos.")
        return self.generations(prepared, params)

    def prepare_chat(self, chat: Chat, limit: int) -> PreparedInput:
        """Raises `ChatError`, or `PromptTooLong` for a prompt that is past `limit` tokens."""
        return prepare_chat(chat, self._loaded.tokenizer, limit, lambda: self._loaded.vocabulary)

    def compile_structure(self, structure: Mapping[str, Any], strict: bool = False) -> Callable[[], Constraint]:
        """What makes each choice's constraint. Unless `strict`, keywords that cannot be enforced are ignored."""
        return self._grammar(json.dumps(structure), strict).copy

    def check_prompt(self, prompt: Sequence[int]) -> None:
        self._loaded.source.check_prompt(prompt)
        if len(prompt) >= (self._loaded.max_model_len or math.inf):
            raise PromptTooLong(
                f"The prompt has {len(prompt)} tokens, and the context of {self._loaded.context} must hold the answer "
                "too. Shorten it, or raise max_model_len.",
                len(prompt),
            )
        if len(prompt) >= self._loaded.context:
            raise PromptTooLong(
                f"The prompt has {len(prompt)} tokens, and the cache allows a context of only {self._loaded.context}. "
                "Shorten it, or give the cache more memory.",
                len(prompt),
            )

    def generations(self, prepared: PreparedInput, params: SamplingParams, parsed: bool = False) -> list[Generation]:
        """The `n` choices. If their text is `parsed` as it arrives, it keeps the special tokens that a parser needs."""
        generations = []
        for choice in range(params.n):
            constraint = prepared.new_constraint() if prepared.new_constraint else None
            generations.append(self.generation(prepared.prompt, params, choice, constraint, prepared.form, parsed))
        return generations

    def generation(
        self,
        prompt: Sequence[int],
        params: SamplingParams | None,
        choice: int = 0,
        constraint: Constraint | None = None,
        form: AnswerFormat | None = None,
        parsed: bool = False,
    ) -> Generation:
        """One choice. `choice` and `constraint` take the place of `params.n` and `params.structured_outputs`."""
        source, tokenizer = self._loaded.source, self._loaded.tokenizer
        params = with_defaults(params or SamplingParams(), source.defaults)
        self.check_prompt(prompt)
        source.check_tokens("logit_bias", params.logit_bias or ())
        source.check_tokens("stop_token_ids", params.stop_token_ids or ())
        markers = form.special_tokens if form and parsed else ()
        shown = markers if params.skip_special_tokens else EVERY_SPECIAL_TOKEN
        detokenizer = Detokenizer(tokenizer.decode, prompt, params.stop or (), params.min_tokens or 0, shown)
        prediction = self._predicted_tokens(params.prediction) if params.prediction is not None else ()
        if (budget := params.thinking_token_budget) is not None:
            constraint = ThinkingBudget(budget, tokenizer, source.config.vocab_size, prompt, constraint)
        ends = self._end_tokens(prompt, params)
        request = Request(prompt, params, ends, self._loaded.context, detokenizer.push, choice, constraint, prediction)
        if isinstance(prompt, ChatPrompt) and self._loaded.cache.states:
            request.branch_points = prompt.branch_points()
        return Generation(request, detokenizer, prompt, params, form)

    def _end_tokens(self, prompt: Sequence[int], params: SamplingParams) -> set[int]:
        source, tokenizer = self._loaded.source, self._loaded.tokenizer
        declared = set(source.end_tokens)
        if isinstance(prompt, ChatPrompt) and tokenizer.end_token is not None:
            declared.add(tokenizer.end_token)
        ends = {token for token in declared if not params.ignore_eos and 0 <= token < source.config.vocab_size}
        return ends.union(params.stop_token_ids or ())

    def _rewrites_calls(self, chat: Chat) -> bool:
        """Some templates drop earlier calls. A caller who hands the template its tools has taken charge of that."""
        tokenizer, options = self._loaded.tokenizer, chat.template_options
        if not (has_tool_calls(chat.messages) and tokenizer.chat_template) or options.get("tools"):
            return False
        return tool_support(tokenizer, options).dialect is not None


def _checked(params: object) -> SamplingParams:
    if not isinstance(params, SamplingParams | None):
        raise DraftwoodError(f"params must be a SamplingParams, not {type(params).__name__}.")
    return params or SamplingParams()


def _compile(loaded: LoadedModel, structure_json: str, strict: bool) -> "Grammar":
    return loaded.vocabulary.compile_structure(json.loads(structure_json), strict)


def _encode_prediction(loaded: LoadedModel, text: str) -> list[int]:
    try:
        tokens = loaded.tokenizer.encode(text, loaded.context, add_special_tokens=False)
    except DraftwoodError as error:
        raise DraftwoodError(str(error).replace("The prompt", "The prediction")) from error
    return [token for token in tokens if token < loaded.source.config.vocab_size]
