"""The last words of `draftwood train`: whether the new drafter beats the automatic one, and so which to use."""

import shlex
from collections.abc import Callable
from pathlib import Path

from draftwood.cli.terminal import printable, say
from draftwood.core.errors import brief
from draftwood.core.intervals import LEAST_SAMPLES
from draftwood.train.comparison import LEAST_TOKENS, Comparison


def report_verdict(compare: Callable[[], Comparison | str], out: Path) -> None:
    """`compare` returns the comparison, or the reason why this run allows none. Its failure is not the command's."""
    say(f"The drafter is saved in {out}.")
    option = f"--drafter {shlex.quote(str(out))}"
    bench = f"To choose, run `draftwood bench` on your prompts with and without {option}"
    retry = f"The drafter is intact. Repeat the command to compare again, or try it with {option}"
    try:
        comparison = compare()
    except KeyboardInterrupt:
        say(f"The comparison with the automatic drafter was interrupted. {retry}")
        raise
    except Exception as error:
        cause = "out of memory" if type(error).__name__.endswith("MemoryError") else brief(error)  # PyTorch's too
        say(f"The comparison with the automatic drafter failed: {cause}. {retry}")
        return
    if isinstance(comparison, str):
        print(f"Unclear whether it beats the automatic drafter: {comparison}.", flush=True)
        say(bench)
        return
    print(printable(_finding(comparison)), flush=True)
    if missing := " and ".join(comparison.unavailable):
        say(f"Not compared with {missing}, which the automatic choice prefers but could not load.")
        say("Repeat the command to compare again once that is fixed.")
    advice = {
        "faster": f"Until then, use it with {option}" if missing else f"Use it with {option}",
        "slower": "Keep the automatic drafter: leave out --drafter. More prompts and minutes make a better drafter.",
        "unclear": f"Nothing shows that it is worth using. {bench}",
    }
    say(advice[comparison.verdict])


def _finding(comparison: Comparison) -> str:
    rival, count = f"{comparison.rival}, the automatic drafter", len(comparison.pairs)
    too_few = (
        f"Unclear whether it beats {rival}: a verdict needs {LEAST_SAMPLES} prompts and {LEAST_TOKENS} tokens, "
        f"but only {count} and {comparison.tokens} were timed."
    )
    if not count:
        return too_few
    (ours, theirs), interval = comparison.speeds, comparison.interval
    headlines = {
        "faster": f"Faster than {rival}.",
        "slower": f"Slower than {rival}.",
        "unclear": f"Unclear whether it beats {rival}: the difference is within the noise." if interval else too_few,
    }
    spread = " (95%: {:.2f} to {:.2f})".format(*interval) if interval else ""
    return (
        f"{headlines[comparison.verdict]} It decodes at {ours / theirs:.2f}x that speed{spread}: {ours:.1f} against "
        f"{theirs:.1f} tokens/s, on {count} unseen prompt{'s' * (count > 1)} with answers of up to "
        f"{comparison.max_tokens} tokens ({comparison.machine})."
    )
