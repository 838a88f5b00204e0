"""`draftwood explain`."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from rich.text import Text
from rich.tree import Tree
from typer import Option

from draftwood.cli import options
from draftwood.cli.answer import load_for_prompt, say_speed
from draftwood.cli.options import Shared, with_shared
from draftwood.cli.prompt import check_unread_stdin, prompt_text
from draftwood.cli.terminal import printable
from draftwood.core.files import require_writable

if TYPE_CHECKING:
    from draftwood.explain.rounds import NodeRecord, RoundRecord


@with_shared(*options.ANSWERING, "raw")
def explain(
    shared: Shared,
    prompt: options.Prompt,
    html: Annotated[Path | None, Option(help="Also write the rounds to this file, as one page.")] = None,
    max_tokens: options.MaxTokens = 64,
    costs: options.Costs = None,
) -> None:
    """Answer one prompt, and show each round's tree with its scores and the accepted path."""
    params = shared.sampling_params()
    loading = shared.load_options().checked()
    text = prompt_text(prompt)
    require_writable(html, inputs=[costs], signature=b"<title>Draftwood: round by round</title>")

    from draftwood.explain.page import render_page
    from draftwood.explain.rounds import record_rounds
    from draftwood.processing.input import InputProcessor

    messages = [*shared.new_conversation(), {"role": "user", "content": text}]
    loaded, method, tokens = load_for_prompt(shared, loading, params, messages)
    check_unread_stdin("- as the prompt")
    engine = loaded.engine(method)
    generation = InputProcessor(loaded).generation(tokens, params)
    records: Iterable[RoundRecord] = record_rounds(
        engine, generation, loaded.costs(), lambda token: loaded.tokenizer.decode([token], special=True)
    )
    if html:  # before printing, which a closed pipe would end
        records = list(records)
        output = generation.output()
        facts = {"Model": shared.model, "Drafter": engine.drafter.name, "Method": shared.method}
        facts["Machine"] = loaded.target.backend.describe()
        facts["Costs"] = f"from {costs}" if costs else "measured on this machine"
        facts["Result"] = f"{output.stats.tokens} tokens, {output.stats.tokens_per_round:.2f} per round"
        html.write_text(render_page(records, text, facts), "utf-8", errors="replace")
    console = Console(highlight=False)
    for record in records:
        _print(console, record)
    say_speed(generation.output())


def _print(console: Console, record: "RoundRecord") -> None:
    if record.root is None:
        console.print(Text(f"Prefill gave {_quoted(record.text)}"))
        return
    counts = f"{record.tokens - 1} of {record.rows - 1} draft tokens accepted, then {_quoted(record.bonus_token)}"
    console.print(Text(f"\nRound {record.number}: {counts}", "bold"))
    tree = Tree(Text(_quoted(record.root.text)), guide_style="dim")
    _add_children(tree, record.root)
    Console(width=max(console.width, 48 + 4 * max(node.depth for node in record.root.walk()))).print(tree)


def _add_children(branch: Tree, node: "NodeRecord") -> None:
    for child in node.children:
        label = Text(f"{_quoted(child.text)} {child.score:.3f}{' accepted' * child.accepted}", "green" * child.accepted)
        _add_children(branch.add(label), child)


def _quoted(text: str) -> str:
    return f'"{printable(text)}"'
