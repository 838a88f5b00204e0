"""The grammar of an answer that may hold reasoning, tool calls and structured output."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from draftwood.core.sampling import Constraint
from draftwood.text.answer_parser import AnswerFormat
from draftwood.text.dialects.syntax import Function
from draftwood.text.dialects.table import Dialect
from draftwood.text.grammars.lark import ANY_TEXT, NEWLINES, PADDING, LarkRules
from draftwood.text.grammars.schema_defaults import as_meant
from draftwood.text.grammars.triggered import TriggeredGrammar
from draftwood.text.grammars.vocabulary import Vocabulary
from draftwood.text.reasoning import HARMONY, Channels, Start

_NOT_JSON = r"/\s*[^\s{](?s:.*)/"


class AnswerGrammar:
    def __init__(self, vocabulary: Vocabulary, form: AnswerFormat, may_reason: bool) -> None:
        """Unless the model `may_reason`, it cannot open a block of reasoning before a constrained answer."""
        self._vocabulary, self._form, self._may_reason = vocabulary, form, may_reason
        self._rules = LarkRules(vocabulary.special_token)

    def forced_call(self, dialect: Dialect, functions: Sequence[Function]) -> Callable[[], Constraint]:
        if self._form.start is Start.CALL:
            return self._compile(self._body(dialect, functions))
        return self._compile(self._after_reasoning(self._calls(dialect, functions)))

    def structure(
        self, structure: Mapping[str, Any], strict: bool, functions: Sequence[Function] = ()
    ) -> Callable[[], Constraint]:
        """Text that follows `structure`, or else calls of `functions`."""
        answers = [self._content("@structure")]
        answers += [self._calls(self._form.dialect, functions)] if self._form.dialect else []
        source = self._vocabulary.structure_source(structure, strict)
        return self._compile(self._after_reasoning(self._rules.either(answers)), structure=source)

    def optional_calls(self, dialect: Dialect, functions: Sequence[Function]) -> Callable[[], Constraint]:
        """Free text, in which any call must be well formed."""
        form, rules = self._form, self._rules
        if dialect.opening:
            source = rules.source(self._after_opening(dialect, functions))
            grammar = self._vocabulary.compile_lark(source, **rules.subgrammars)
            reasoning = form.start is Start.REASONING
            return partial(TriggeredGrammar, grammar, dialect.opening, self._vocabulary, reasoning, form.reasoning)
        calls = self._calls(dialect, functions)
        if dialect.bare:
            return self._compile(self._after_reasoning(rules.either([calls, _NOT_JSON])))
        preamble = f"{rules.literal('<|channel|>commentary<|message|>')} {self._rest_of_message()}"
        answer = rules.either([calls, self._content(ANY_TEXT)])
        return self._compile(self._after_reasoning(f"({preamble})? {answer}"))

    def _compile(self, start: str, **named: str) -> Callable[[], Constraint]:
        return self._vocabulary.compile_lark(self._rules.source(start), **named, **self._rules.subgrammars).copy

    def _after_reasoning(self, answer: str) -> str:
        form, rules = self._form, self._rules
        if form.reasoning.channels:
            opening, rest = rules.literal(form.reasoning.opening), self._rest_of_message()
        else:
            opening = f"{NEWLINES} {rules.literal(form.reasoning.opening)}"
            rest = f"{rules.text_until(form.reasoning.closing)} {NEWLINES}"
        if form.start is Start.REASONING:
            return f"{rest} {answer}"
        return f"({opening} {rest})? {answer}" if self._may_reason and form.start is Start.TURN else answer

    def _rest_of_message(self) -> str:
        reasoning = self._form.reasoning
        start = reasoning.channels.start if reasoning.channels else ""
        return f"{self._rules.text_until(reasoning.closing)} {self._rules.literal(start)}"

    def _content(self, text: str) -> str:
        reasoning, literal = self._form.reasoning, self._rules.literal
        if self._form.start is Start.CONTINUATION:
            return text
        if reasoning is HARMONY:
            return f"{literal('<|channel|>final')} ({literal(' <|constrain|>json')})? {literal('<|message|>')} {text}"
        return f"{literal(reasoning.channels.answer)} {text}" if reasoning.channels else self._wrapped(text)

    def _wrapped(self, text: str) -> str:
        """The parser leaves these markers out, wherever they stand."""
        reasoning = self._form.reasoning
        if not (reasoning.wrappers and self._form.split) or reasoning.readable:
            return text
        wrappers = " ".join(f"({self._rules.literal(each)})?" for each in reasoning.wrappers)
        return f"{wrappers} {text} {wrappers}"

    def _calls(self, dialect: Dialect, functions: Sequence[Function]) -> str:
        rules, channels = self._rules, self._form.reasoning.channels
        if not dialect.opening:
            tag = "<|python_tag|>"  # Llama may write this first
            is_token = dialect.bare and self._vocabulary.special_token(tag) is not None
            return f"{rules.literal(tag)}? " * is_token + self._body(dialect, functions)
        block = rules.rule(f"{rules.literal(dialect.opening)} {self._after_opening(dialect, functions)}")
        if channels:
            return f"{self._recipient(channels, functions)} {block}"
        repeats = self._form.parallel and not (dialect.syntax.listed or dialect.grouped)
        calls = rules.repeated(block, NEWLINES, 1, None if repeats else 1)
        calls = f"{NEWLINES} {calls}" if dialect.grouped else calls
        # A model that ends its turn with a newline must not be forced into another call by it.
        return self._wrapped(f"{calls} {NEWLINES}" if dialect.closing else calls)

    def _recipient(self, channels: Channels, functions: Sequence[Function]) -> str:
        if channels.recipient is None:
            return ""
        return self._rules.either(self._rules.literal(each.name.join(channels.recipient)) for each in functions)

    def _after_opening(self, dialect: Dialect, functions: Sequence[Function]) -> str:
        prefix = dialect.syntax.tag_prefix  # a terminal of its own, as within the calls
        closing = " ".join(map(self._rules.literal, filter(None, [prefix, dialect.closing.removeprefix(prefix)])))
        closing = closing and f" {PADDING} {closing}"
        most = None if dialect.grouped and self._form.parallel else 1
        call = self._rules.rule(self._body(dialect, functions))
        return f"{PADDING} {self._rules.repeated(call, PADDING, 1, most)}{closing}"

    def _body(self, dialect: Dialect, functions: Sequence[Function]) -> str:
        usable = [
            Function(name, as_meant(self._vocabulary.usable_schema(parameters, strict), strict), strict, grammar)
            for name, parameters, strict, grammar in functions
        ]
        return dialect.syntax.grammar(self._rules, usable, self._form.parallel)
