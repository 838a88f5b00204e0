from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from rich.text import Text
from rich.tree import Tree
from typer import Context, Option

from draftwood.cli import options
from draftwood.cli.answer import say_speed
from draftwood.cli.prompt import prompt_text, warn_of_unread_stdin
from draftwood.cli.terminal import printable
from draftwood.core.files import require_writable

if TYPE_CHECKING:
    from draftwood.explain.rounds import NodeRecord, RoundRecord


def explain(
    context: Context,
    model: options.Model,
    prompt: options.Prompt,
    html: Annotated[Path | None, Option(help="Also write the rounds to this file, as one page.")] = None,
    drafter: options.Drafter = "auto",
    method: options.Method = "auto",
    max_tokens: options.MaxTokens = 64,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    seed: options.Seed = None,
    stop: options.Stop = None,
    raw: options.Raw = False,
    system: options.System = None,
    thinking: options.Thinking = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    quantize: options.Quantize = None,
    kv_dtype: options.KvDtype = "auto",
    tensor_parallel_size: options.TensorParallelSize = 1,
    lora: options.Lora = None,
    costs: options.Costs = None,
) -> None:
    """Answer one prompt, and show each round's tree with its scores and the accepted path."""
    params, loading = options.sampling_params(context), options.load_options(context).checked()
    text = prompt_text(prompt)
    require_writable(html, inputs=[costs])

    from draftwood.explain.page import render_page
    from draftwood.explain.rounds import record_rounds
    from draftwood.loading.loaded import LoadedModel
    from draftwood.loading.source import ModelSource
    from draftwood.methods import parse_method

    chosen, source = parse_method(method), ModelSource(model, lora=lora)
    options.warn_of_unused_filters(params, source.defaults)
    messages = [*options.opening_messages(system), {"role": "user", "content": text}]
    tokens = source.prompt(messages, raw, options.template_options(thinking))
    loaded = LoadedModel(source, [chosen], loading)
    warn_of_unread_stdin("- as the prompt")
    engine, generation = loaded.engine(chosen), loaded.generation(tokens, params)
    records: Iterable[RoundRecord] = record_rounds(
        engine, generation, loaded.costs(), lambda token: source.tokenizer.decode([token], special=True)
    )
    if html:  # before printing, which a closed pipe would end
        records, output = list(records), generation.output()
        facts = {"Model": model, "Drafter": engine.drafter.name, "Method": method}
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
