"""A grammar that constrains only what follows a trigger, such as a tool call's opening marker."""

from draftwood.core.arrays import Bools
from draftwood.text.grammar import Grammar
from draftwood.text.reasoning import ReasoningFormat
from draftwood.text.vocabulary import Vocabulary


class TriggeredGrammar:
    """The text is free, but what follows each `trigger` outside the model's reasoning must match."""

    def __init__(
        self, grammar: Grammar, trigger: str, vocabulary: Vocabulary, reasoning: bool, form: ReasoningFormat
    ) -> None:
        """`reasoning` is whether the prompt ends inside a block of reasoning."""
        self._grammar, self._trigger, self._vocabulary, self._reasoning = grammar, trigger, vocabulary, reasoning
        self._form, self._longest_tag, self._recent = form, max(len(form.opening), len(form.closing)), b""
        self._active: Grammar | None = None

    @property
    def ready(self) -> bool:
        return self._active is None or self._active.ready

    @property
    def grammar(self) -> Grammar | None:
        return self._active if self._active and not self._active.complete else None

    def allowed(self) -> Bools | None:
        return grammar.allowed() if (grammar := self.grammar) else None

    def advance(self, token: int) -> None:
        if grammar := self.grammar:
            grammar.advance(token)
            return
        known = self._recent[-len(self._trigger) - self._longest_tag :]
        self._recent, start = known + self._vocabulary.token_bytes(token), max(0, len(known) - self._longest_tag)
        # Latin-1 has a character for each byte.
        while tag := self._form.next_tag(self._recent.decode("latin-1"), self._reasoning, start):
            self._recent, self._reasoning, start = self._recent[tag.end() :], not self._reasoning, 0
        _, found, rest = self._recent.partition(self._trigger.encode())
        if found:
            # The token that ends the trigger may hold more text. If that breaks the grammar, this was no call.
            started, tokens, self._recent = self._grammar.copy(), self._vocabulary.tokenize(rest), b""
            if not self._reasoning and started.accepts(tokens):
                self._active = started
                started.advance(*tokens)
