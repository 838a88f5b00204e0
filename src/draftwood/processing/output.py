"""`OutputProcessor`: from the tokens of generations to text, reasoning and tool calls, whole or in updates."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from draftwood.core.params import SamplingParams
from draftwood.engine.request import Request, Stats
from draftwood.text.answer_parser import AnswerDelta, AnswerFormat, StreamParser, new_parser
from draftwood.text.detokenizer import Detokenizer
from draftwood.text.reasoning import opening_reasoning
from draftwood.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Output:
    text: str
    token_ids: list[int]  # an end token is included here, though not in `text`
    logprobs: list[dict[int, float]]  # per token: its id, then any alternatives, each with its log-probability
    finish_reason: str  # "stop" or "length"
    stats: Stats = field(compare=False)
    prompt_logprobs: list[dict[int, float] | None] | None = None  # likewise; the first token has none
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list, compare=False)  # their ids are random
    content: str = field(default="", compare=False, repr=False)  # `text` without the reasoning and the calls
    prompt_token_ids: list[int] = field(default_factory=list, compare=False, repr=False)
    _other_choices: tuple["Output", ...] = field(default=(), repr=False)

    @property
    def outputs(self) -> list["Output"]:
        """All `n` choices. This object's own fields are those of the first."""
        return [replace(self, _other_choices=()), *self._other_choices]


@dataclass(frozen=True)
class ChoiceUpdate:
    """One choice's new output from one round."""

    choice: int
    text: str
    tokens: list[int]
    logprobs: list[dict[int, float]]
    finish_reason: str | None
    stats: Stats  # final once there is a finish reason
    prompt_logprobs: list[dict[int, float] | None] | None  # in the first update, if they were asked for


@dataclass(frozen=True, eq=False)
class Generation:
    """One choice: the engine's request, with all that it takes to read its tokens."""

    request: Request
    detokenizer: Detokenizer
    prompt: Sequence[int]
    params: SamplingParams  # with the model's defaults
    form: AnswerFormat | None  # how the answer to a chat is parsed

    def take_text(self) -> str:
        if self.request.error:
            raise self.request.error
        if self.request.finish_reason:
            self.detokenizer.finish()
        return self.detokenizer.take()

    def next_piece(self) -> tuple[str, bool] | None:
        """The new text and whether it is the last. None if there is no new text and the request goes on."""
        piece = self.take_text(), self.request.finish_reason is not None
        return piece if any(piece) else None

    def output(self) -> Output:
        """Its text is not parsed."""
        request = self.request
        if request.error:
            raise request.error
        if request.finish_reason is None:
            raise RuntimeError("the request has not finished")
        self.detokenizer.finish()
        text, reason = self.detokenizer.text, request.finish_reason
        return Output(
            text,
            request.output,
            request.logprobs,
            reason,
            request.stats,
            request.prompt_logprobs,
            content=text,
            prompt_token_ids=list(self.prompt),
        )


class OutputProcessor:
    """Reads the choices of one request: as they go, with `update` and `parse`, or at their end, with `output`."""

    def __init__(self, tokenizer: Tokenizer, generations: Sequence[Generation], streamed: bool = False) -> None:
        """If the answer is `streamed`, a tool call's arguments are passed on as they are written."""
        self.generations = generations
        self.sent_tokens = [0] * len(generations)  # in each choice's updates so far
        self.parsers = [new_parser(each.form, eager=streamed) for each in generations]
        self._tokenizer = tokenizer

    def update(self, choice: int) -> ChoiceUpdate | None:
        """What is new since the last call, if anything. Call it on the engine's thread. Raises the request's error."""
        generation, sent = self.generations[choice], self.sent_tokens[choice]
        request = generation.request
        new = request.tokens[request.stats.prompt_tokens + sent :]
        self.sent_tokens[choice] += len(new)
        if not (new or request.finish_reason):
            return None
        text = generation.take_text()
        logprobs, request.logprobs = request.logprobs, []
        prompt_logprobs = None if sent else request.prompt_logprobs
        return ChoiceUpdate(choice, text, new, logprobs, request.finish_reason, request.stats, prompt_logprobs)

    def parse(self, update: ChoiceUpdate) -> AnswerDelta:
        """This is a step of its own, so that it takes none of the engine's time."""
        reason = update.finish_reason
        return self.parsers[update.choice].read(update.text, last=reason is not None, cut_off=reason == "length")

    def output(self) -> Output:
        """The choices must be those of one prompt, and must all have finished."""
        first, *others = map(self._parsed_output, self.generations)
        return replace(first, _other_choices=tuple(others))

    def _parsed_output(self, generation: Generation) -> Output:
        output = generation.output()
        prompt, params, form = generation.prompt, generation.params, generation.form
        tokens = generation.request.text_tokens
        if form is None:
            if not (opening := opening_reasoning(self._tokenizer, prompt, tokens)):
                return output
            form = AnswerFormat(*opening, split=True)
        # The text is decoded again, this time with the special tokens that the parser must see.
        marked = Detokenizer(
            self._tokenizer.decode, prompt, params.stop or (), params.min_tokens or 0, form.special_tokens
        )
        any(map(marked.push, tokens))  # ends at a stop string
        marked.finish()
        parser = StreamParser(form)
        parsed = parser.read(marked.text, last=True, cut_off=output.finish_reason == "length")
        calls = [call.described() for call in parser.calls if call.whole]
        return replace(output, reasoning=parsed.reasoning or None, tool_calls=calls, content=parsed.content)
