"""`draftwood profile`."""

from typing import Annotated

from typer import Option

from draftwood.cli import options
from draftwood.cli.charts import draw_costs, require_chart
from draftwood.cli.options import Shared, with_shared
from draftwood.cli.terminal import print_table
from draftwood.costs.table import Costs

_BAR_WIDTH = 30


@with_shared(*options.LOADING)
def profile(
    shared: Shared,
    drafter: options.Drafter = "auto",
    refresh: Annotated[bool, Option("--refresh", help="Measure again, even if a table is stored.")] = False,
    as_json: options.Json = False,
    plot: options.Plot = None,
) -> None:
    """Show what a forward pass costs on this machine. The JSON is a cost table for --costs."""
    loading = shared.load_options().checked()
    require_chart(plot)

    from draftwood.loading.loaded import LoadedModel
    from draftwood.methods.auto import Auto

    costs = LoadedModel(shared.open_model(), [Auto()], loading).costs(refresh)
    if as_json:
        print(costs.to_json())
    else:
        _print(costs)
    if plot:
        draw_costs(costs, plot)


def _print(costs: Costs) -> None:
    one_row = costs.verify.seconds[0][0]
    titles = {
        "Target pass": costs.verify,
        "Drafter, first step": costs.begin,
        "Drafter, each further level": costs.expand,
    }
    longest = max(costs.verify.seconds[0])
    for title, curve in titles.items():
        rows = []
        for count, *times in zip(curve.rows, *curve.seconds, strict=True):
            bar = "█" * min(_BAR_WIDTH, round(_BAR_WIDTH * times[0] / longest)) or "▏"
            rows.append([str(count), *(f"{1e3 * seconds:.2f}" for seconds in times), f"{times[0] / one_row:.2f}x", bar])
        headings = ["rows", *(f"ms at context {context}" for context in curve.contexts), "of a plain pass", ""]
        print_table(title, headings, rows, text_columns=[len(headings) - 1])
