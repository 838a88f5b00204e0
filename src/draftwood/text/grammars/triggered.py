"""A grammar that applies only after a marker, such as the opening of a tool call."""

from draftwood.core.arrays import Bools
from draftwood.text.grammars.grammar import Grammar
from draftwood.text.grammars.vocabulary import Vocabulary
from draftwood.text.reasoning import ReasoningFormat


class TriggeredGrammar:
    """The text is free, but what follows each `trigger` outside the model's reasoning must match.

    Inside the reasoning, a call is only followed. It would count if the model ended its turn there. So if it breaks the
    grammar, the model cannot end its turn until it has closed the reasoning.
    """

    def __init__(
        self, grammar: Grammar, trigger: str, vocabulary: Vocabulary, reasoning: bool, form: ReasoningFormat
    ) -> None:
        """`reasoning` is whether the prompt ends inside a block of reasoning."""
        self._grammar = grammar
        self._trigger = trigger.encode()
        self._vocabulary = vocabulary
        self._reasoning = reasoning
        self._form = form
        self._recent = b""  # the end of the free text
        self._active: Grammar | None = None
        self._broken = False  # by a call in this block of reasoning

    @property
    def ready(self) -> bool:
        return self._active is None or self._active.ready

    @property
    def grammar(self) -> Grammar | None:
        return None if self._reasoning else self._unfinished

    def allowed(self) -> Bools | None:
        if self._reasoning:
            return self._vocabulary.all_but_end if self._broken else None
        return grammar.allowed() if (grammar := self._unfinished) else None

    def advance(self, token: int) -> None:
        if grammar := self._unfinished:
            if not self._reasoning:
                grammar.advance(token)
                return
            if (allowed := grammar.allowed()) is None or allowed[token]:
                grammar.advance(token)
            else:
                self._active, self._broken = None, True
        self._read(self._vocabulary.token_bytes(token))

    @property
    def _unfinished(self) -> Grammar | None:
        return self._active if self._active and not self._active.complete else None

    def _read(self, text: bytes) -> None:
        longest_tag = max(len(self._form.opening), len(self._form.closing))
        known = self._recent[-len(self._trigger) - longest_tag :]
        self._recent = known + text
        start = max(0, len(known) - longest_tag)
        # Latin-1 has a character for each byte.
        while tag := self._form.next_tag(self._recent.decode("latin-1"), self._reasoning, start):
            self._recent = self._recent[tag.end() :]
            self._reasoning = not self._reasoning
            self._active, self._broken = None, False
            start = 0
        _, found, rest = self._recent.partition(self._trigger)
        if found:
            self._recent = b""
            # The token that ends the trigger may hold more text. If that breaks the grammar, this was no call.
            self._active = self._unfinished or self._grammar.after(rest)
