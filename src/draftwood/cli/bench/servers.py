"""`draftwood bench --against`: our server against others."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cache, partial

from draftwood.bench.client import rival_endpoints
from draftwood.bench.race import OURS, Ratio, Standing, Turn, own_server, race, standings
from draftwood.cli.bench.job import BenchJob, interval_text
from draftwood.cli.charts import Bar, draw_speedups
from draftwood.cli.terminal import print_table, printable, progress
from draftwood.core.batch import MAX_BATCH
from draftwood.core.errors import DraftwoodError, warn
from draftwood.core.intervals import LEAST_SAMPLES
from draftwood.text.prompt_files import FilePrompt


def race_servers(job: BenchJob, urls: Sequence[str], keys: Sequence[str], models: Sequence[str]) -> None:
    if len(job.methods) > 1 or len(job.batches) > 1:
        raise DraftwoodError(
            "--against takes one --method and one --batch, since a server could reuse a repeated prompt's KV cache."
        )
    [batch] = job.batches
    prompts = _whole_batches(job.prompts, batch)
    others = rival_endpoints(urls, keys, models)
    source = job.shared.open_model()
    for prompt in prompts:  # one that is too long is refused before the race
        source.file_prompt(prompt, job.shared.raw, job.shared.template_options)
    settings = job.sampling
    if job.shared.template_options:
        settings["chat_template_kwargs"] = job.shared.template_options
    warn_once = cache(warn)

    def count_tokens(text: str) -> int:
        if text:
            warn_once(f"A server reports no usage, so its text is counted with the tokenizer of {job.shared.model}.")
        return len(source.tokenizer.encode(text, len(text) + 1, add_special_tokens=False))

    conversations = [prompt.messages for prompt in prompts]
    with own_server(job.shared.model, _serve_options(job)) as (ours, about), progress("Racing") as advance:
        turns = race({OURS: ours, **others}, conversations, settings, batch, job.shared.raw, count_tokens, advance)
    results = standings(turns)
    machine = about.get("Model", "").removeprefix(f"{source.name} (").removesuffix(")")
    drafter = about.get("Drafter", "no drafter").partition(" (")[0]
    title = f"{job.shared.model} with {drafter}; {machine}"
    job.report(
        {"drafter": drafter, "machine": machine, "method": job.methods[0], "batch": batch}
        | {"against": {url: each.model for url, each in others.items()}}
        | {"standings": list(map(asdict, results)), "turns": list(map(asdict, turns))},
        partial(draw_speedups, _panels(results[1:]), title, "Draftwood's speed over the server's"),
        partial(_print, results, turns, title, len(conversations), batch),
    )


def _whole_batches(prompts: list[FilePrompt], batch: int) -> list[FilePrompt]:
    """A short batch would be another load, and one filled with repeats could reuse their KV cache."""
    if len(prompts) < batch:
        raise DraftwoodError(
            f"--batch {batch} needs as many prompts, and there are {len(prompts)}. "
            "Give more, such as --prompts standard."
        )
    if extra := len(prompts) % batch:
        warn(f"The last {extra} of the {len(prompts)} prompts would not fill a batch of {batch}, and will not be sent.")
    return prompts[: len(prompts) - extra]


def _serve_options(job: BenchJob) -> list[str]:
    given = asdict(job.loading)
    given |= {name: getattr(job.shared, name) for name in ("lora", "revision", "chat_template")}
    given |= {"method": job.methods[0], "max_batch": max(MAX_BATCH, *job.batches)}
    return [f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value is not None]


def _panels(others: Sequence[Standing]) -> dict[str, list[Bar]]:
    ratios = {
        "decoding": [each.decode_ratio for each in others],
        "end to end": [each.end_to_end_ratio for each in others],
    }
    return {
        name: [Bar(each.server, ratio.value, ratio.interval) for each, ratio in zip(others, own, strict=True) if ratio]
        for name, own in ratios.items()
    }


def _print(results: Sequence[Standing], turns: Sequence[Turn], title: str, prompts: int, batch: int) -> None:
    def cells(ratio: Ratio | None) -> list[str]:
        return [f"{ratio.value:.2f}x", interval_text(ratio.interval)] if ratio else ["", ""]

    print(printable(title))
    rows = [
        [
            each.server,
            f"{each.decode_tokens_per_second:.1f}" if each.decode_tokens_per_second else "not streamed",
            f"{each.first_token_seconds:.2f}",
            f"{each.end_to_end_tokens_per_second:.1f}",
        ]
        for each in results
    ]
    headings = ["server", "decoding, tokens/s a request", "first token, median s", "end to end, tokens/s in all"]
    print_table(f"{batch} at once", headings, rows)
    rows = [
        [each.server, *cells(each.decode_ratio), *cells(each.end_to_end_ratio), f"{each.same_answers} of {prompts}"]
        for each in results[1:]
    ]
    print_table("Draftwood's speed over", ["server", "decoding", "95%", "end to end", "95%", "same text"], rows)
    if len(turns) < LEAST_SAMPLES * len(results):
        print(f"An interval needs at least {LEAST_SAMPLES} batches of prompts.")
    ours = [turn.prompt_tokens[0] for turn in turns if turn.server == OURS]
    for each in results[1:]:
        theirs = [turn.prompt_tokens[0] for turn in turns if turn.server == each.server]
        if pair := next(((a, b) for a, b in zip(ours, theirs, strict=True) if b and a != b), None):
            counts = f"{each.server} counts {pair[1]} tokens in a prompt where Draftwood counts {pair[0]}"
            print(printable(f"{counts}, so its model or chat template differs."))
