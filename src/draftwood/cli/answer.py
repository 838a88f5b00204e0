"""Showing one answer."""

from contextlib import closing
from typing import TYPE_CHECKING

from draftwood.cli.terminal import say, write_answer

if TYPE_CHECKING:
    from draftwood.engine.driver import Driver
    from draftwood.text.output import Generation, Output


def stream_answer(driver: "Driver", generation: "Generation") -> "Output":
    from draftwood.text.output import stream_text

    with closing(stream_text(driver, generation)) as pieces:
        write_answer(pieces)
    return generation.output()


def say_speed(output: "Output") -> None:
    stats = output.stats
    parts = [f"{stats.tokens} token{'s' * (stats.tokens != 1)}", f"the first after {stats.prefill_seconds:.2f} s"]
    if stats.reused_tokens:
        parts.append(f"{stats.reused_tokens} of {stats.prompt_tokens} prompt tokens reused")
    if stats.rounds:
        parts += [f"{stats.tokens_per_second:.1f} tokens per second", f"{stats.tokens_per_round:.2f} tokens per round"]
    say(", ".join(parts))
