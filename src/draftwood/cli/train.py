from typer import Typer

from draftwood.cli.train_drafter import train_drafter
from draftwood.cli.train_taps import taps

app = Typer(help="Train a drafter, or the scorer of --method taps.", rich_markup_mode=None)

_DRAFTERS = {
    "domino": "a Domino drafter: one pass drafts a block, and a small head corrects it along each path",
    "dflash": "a DFlash drafter: one pass drafts a block",
    "eagle3": "an EAGLE-3 drafter: one pass for each depth",
}
for kind, what in _DRAFTERS.items():
    app.command(kind, help=f"Train {what}. The same command continues a run that was stopped.")(train_drafter)
app.command()(taps)
