"""What the chat does with each thing that the user enters: a message gets an answer, and a command is run."""

import json
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from draftwood.cli.answer import say_speed
from draftwood.cli.chat.conversation import Conversation, Message
from draftwood.cli.terminal import say, write_answer
from draftwood.core.errors import DraftwoodError, unknown, warn
from draftwood.core.files import expanded
from draftwood.core.params import with_defaults
from draftwood.engine.driver import Driver
from draftwood.engine.request import Stats
from draftwood.loading.loaded import LoadedModel
from draftwood.processing.input import InputProcessor
from draftwood.processing.output import Generation
from draftwood.processing.run import stream_text
from draftwood.text.answer_parser import AnswerDelta, AnswerFormat, StreamParser
from draftwood.text.reasoning import start_of_prompt
from draftwood.text.text_files import decode_text, read_bytes

COMMAND = re.compile(r"(/[\w?-]*)(?:\s+(.*))?", re.DOTALL)  # so "/usr/bin is full" is a message
_ALIASES = {"/bye": "/exit", "/quit": "/exit", "/?": "/help"}
_WORDS = {"default": None, "on": True, "off": False}
_KEYS = """Enter sends, and Alt-Enter adds a line. A paste stays one message.
Up and Down go through what you have typed, Ctrl-R searches it, and Tab completes a command.
Ctrl-C stops an answer, or clears the line, which Up brings back. Ctrl-D ends the chat.
To send a message that starts like a command, put a space before it."""


class ChatSession:
    def __init__(self, loaded: LoadedModel, driver: Driver, conversation: Conversation) -> None:
        self.ended = False
        self._loaded, self._driver, self._conversation = loaded, driver, conversation
        self._skipped = 0  # the oldest turns, which the model no longer sees
        self._files: list[str] = []  # their texts, for the next message
        self._answers: list[Stats] = []

    def take(self, entry: str) -> None:
        if not (found := COMMAND.fullmatch(entry.rstrip())):
            text = entry.rstrip().lstrip("\n") if "\n" in entry.strip() else entry.strip()  # code keeps its indent
            self._answer([*self._conversation.messages, {"role": "user", "content": "\n\n".join([*self._files, text])}])
            return
        name, argument = _ALIASES.get(found[1], found[1]), found[2] or ""
        if name not in COMMANDS:
            raise DraftwoodError(f"{unknown('command', name, COMMANDS)} To send it as a message, put a space first.")
        command = COMMANDS[name]
        if (argument and not command.takes) or (not argument and command.takes.isalpha()):
            raise DraftwoodError(f"Write it as `{f'{name} {command.takes}'.strip()}`.")
        command.run(self, *[argument] * bool(command.takes))

    def close(self) -> None:
        if self._files:
            warn("No message followed the last /file, so the model never saw it.")

    def _answer(self, messages: list[Message], is_retry: bool = False) -> None:
        """An answer that is stopped stays as far as it got, unless it was to replace another."""
        conversation, loaded = self._conversation.with_messages(messages), self._loaded
        options = {} if conversation.thinking is None else {"enable_thinking": conversation.thinking}
        prompt, skipped = conversation.fitted(
            lambda some: loaded.source.prompt(some, False, options), loaded.context, self._skipped
        )
        form = AnswerFormat(*start_of_prompt(loaded.tokenizer, prompt), split=True)
        generation = InputProcessor(loaded).generation(prompt, conversation.params, form=form, parsed=True)
        if skipped > self._skipped:
            turns = f"{skipped} oldest turns are" if skipped > 1 else "oldest turn is"
            say(f"The context is full, so the {turns} left out from here on. /save still writes them all.")
        self._skipped = skipped
        if not is_retry:
            self._files = []
        answer = _Answer(form)
        try:
            with closing(stream_text(self._driver, generation)) as pieces:
                answer.show(pieces)
            is_retry = False
        finally:
            self._answers.append(generation.request.stats)
            if is_retry:
                say("The earlier answer stays.")
            else:
                self._conversation = conversation.with_messages([*messages, answer.message])
        self._report(generation)

    def _report(self, generation: Generation) -> None:
        say_speed(output := generation.output())
        if output.finish_reason == "length" and len(generation.request.tokens) >= self._loaded.context:
            say("The answer was cut off at the end of the context. Ask the model to go on.")

    def _last_turn(self) -> int:
        if not (starts := self._conversation.turn_starts):
            raise DraftwoodError("The conversation has no message yet.")
        return starts[-1]

    def _system(self, text: str) -> None:
        if text:
            self._conversation = self._conversation.with_system(None if text == '""' else text)
        system = self._conversation.system or self._loaded.tokenizer.system_prompt
        _say_lines(f"System prompt: {system}" if system else "There is no system prompt but the chat template's own.")

    def _file(self, name: str) -> None:
        path = _path(name)
        if not (text := decode_text(read_bytes(path), path).replace("\r\n", "\n").rstrip("\n")).strip():
            raise DraftwoodError(f"{path} is empty.")
        tokens = self._loaded.tokenizer.encode("\n\n".join([*self._files, text]), self._loaded.context)
        InputProcessor(self._loaded).check_prompt(tokens)
        self._files.append(text)
        say(f"{path} will go before your next message. The files for that have {len(tokens):,} tokens.")

    def _retry(self) -> None:
        self._answer(self._conversation.messages[: self._last_turn() + 1], is_retry=True)
        params = with_defaults(self._conversation.params, self._loaded.source.defaults)
        if not params.temperature or params.seed is not None:
            say("With these settings the answer is always the same. Try /set temperature 0.7, and no seed.")

    def _undo(self) -> None:
        if self._files:
            self._files.pop()
            say("The last /file is removed.")
            return
        self._conversation = self._conversation.with_messages(self._conversation.messages[: self._last_turn()])
        self._skipped = max(0, min(self._skipped, len(self._conversation.turn_starts) - 1))
        say("Your last message and its answer are removed.")

    def _clear(self) -> None:
        self._conversation = self._conversation.with_messages([]).with_system(self._conversation.system)
        self._skipped, self._files = 0, []
        say("The conversation is cleared. Its system prompt and settings stay.")

    def _save(self, name: str) -> None:
        self._conversation.save(path := _path(name), self._loaded.source.name)
        say(f"Saved {len(self._conversation.messages)} messages in {path}.")

    def _load(self, name: str) -> None:
        self._conversation = self._conversation.loaded(path := _path(name))
        self._skipped = 0
        say(f"Loaded {len(self._conversation.messages)} messages from {path}.")
        if sys.stdout.isatty() and self._conversation.turn_starts:
            for message in self._conversation.messages[self._last_turn() :]:
                if message["role"] == "user":
                    write_answer(["> ", message["content"]])
                else:
                    _Answer(AnswerFormat(split=True)).show([message["content"]])

    def _set(self, argument: str) -> None:
        name, value, *_ = [*re.split(r"\s*=\s*|\s+", argument, maxsplit=1), ""]
        if name := name.replace("-", "_"):
            if not value:
                raise DraftwoodError("Write it as `/set NAME VALUE`. The value `default` gives the model's own.")
            self._conversation = self._conversation.with_settings({name: _setting(name, value)})
        defaults = self._loaded.source.defaults
        for each, setting in self._conversation.settings.items():
            default = getattr(defaults, each, None)
            shown = "default" if default is None else f"default ({json.dumps(default)})"
            if name in ("", each):
                say(f"{each}: {shown if setting is None else json.dumps(setting)}")

    def _stats(self) -> None:
        loaded, answers = self._loaded, self._answers
        used = answers[-1].prompt_tokens + answers[-1].tokens if answers else 0
        say(f"Model: {loaded.source.name} ({loaded.target.backend.describe()})")
        say(f"Drafter: {self._driver.engine.drafter.name}")
        say(f"Turns: {len(self._conversation.turn_starts)}, with {self._skipped} left out of the context")
        say(f"Context: the last answer ended at {used:,} of {loaded.context:,} tokens")
        if rounds := sum(each.rounds for each in answers):
            tokens = sum(each.tokens - 1 for each in answers if each.rounds)  # the first is the prefill's
            speed = tokens / sum(each.decode_seconds for each in answers)
            say(f"All answers: {speed:.1f} tokens per second, {tokens / rounds:.2f} tokens per round")

    def _help(self) -> None:
        for name, command in COMMANDS.items():
            say(f"{f'{name} {command.takes}':20}{command.help}")
        _say_lines(f"\n{_KEYS}")

    def _exit(self) -> None:
        self.ended = True


class Command(NamedTuple):
    run: Callable[..., None]
    takes: str  # in brackets if it may be left out
    help: str


COMMANDS = {
    "/system": Command(ChatSession._system, "[TEXT]", 'Show or set the system prompt; "" removes it'),
    "/file": Command(ChatSession._file, "PATH", "Put a file's text before your next message"),
    "/retry": Command(ChatSession._retry, "", "Answer the last message again"),
    "/undo": Command(ChatSession._undo, "", "Remove the last message and its answer"),
    "/clear": Command(ChatSession._clear, "", "Start a new conversation"),
    "/save": Command(ChatSession._save, "PATH", "Write the whole conversation and its settings as JSON"),
    "/load": Command(ChatSession._load, "PATH", "Continue a saved conversation"),
    "/set": Command(ChatSession._set, "[NAME VALUE]", "Show the sampling settings, or change one"),
    "/stats": Command(ChatSession._stats, "", "Show the speed, and how full the context is"),
    "/help": Command(ChatSession._help, "", "Show the commands and keys"),
    "/exit": Command(ChatSession._exit, "", "End the chat"),
}


class _Answer:
    """Shows an answer as it streams, and keeps what has been shown."""

    def __init__(self, form: AnswerFormat) -> None:
        self.text = ""
        self._form, self._parser = form, StreamParser(form)
        self._content = self._reasoning = ""

    @property
    def message(self) -> Message:
        """`<think>` tags stay in the content, so that the next prompt can reuse this answer's KV cache."""
        if self._form.reasoning.readable:
            return {"role": "assistant", "content": self.text}
        reasoning = {"reasoning_content": self._reasoning} if self._reasoning else {}
        return {"role": "assistant", "content": self._content} | reasoning

    def show(self, pieces: Iterable[str]) -> None:
        if sys.stdout.isatty():
            from draftwood.cli.chat.markdown import MarkdownStream

            with closing(MarkdownStream()) as stream:
                for _, delta in self._read(pieces):
                    stream.write_reasoning(delta.reasoning)
                    stream.write(delta.content)
        else:
            is_readable = self._form.reasoning.readable
            write_answer(piece if is_readable else delta.content for piece, delta in self._read(pieces))

    def _read(self, pieces: Iterable[str]) -> Iterator[tuple[str, AnswerDelta]]:
        for piece in pieces:
            self.text += piece
            yield piece, self._kept(self._parser.read(piece, last=False))
        yield "", self._kept(self._parser.read("", last=True))

    def _kept(self, delta: AnswerDelta) -> AnswerDelta:
        self._content += delta.content
        self._reasoning += delta.reasoning
        return delta


def _say_lines(text: str) -> None:
    for line in text.split("\n"):
        say(line)


def _path(typed: str) -> Path:
    """A file that is dragged into a terminal arrives quoted as for a shell."""
    if "\0" in typed:
        raise DraftwoodError("A file's name cannot hold a NUL character.")
    with suppress(ValueError):
        if not expanded(typed).exists() and ("\\ " in typed or typed[0] in "'\""):
            [typed] = shlex.split(typed)
    return expanded(typed)


def _setting(name: str, typed: str) -> object:
    if name == "stop" and typed != "default" and not typed.startswith(("[", '"')):
        return typed
    if typed in _WORDS:
        return _WORDS[typed]
    for read in (json.loads, float):
        with suppress(ValueError, RecursionError):
            return read(typed)
    return typed
