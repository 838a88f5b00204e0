"""The `draftwood` command. Commands import the heavy layers only when they run."""

import io
import logging
import os
import sys
import warnings
from typing import Annotated

import typer

import draftwood
from draftwood.cli import batch, bench, chat, explain, generate, models, profile, serve, train
from draftwood.cli.terminal import PrintableFormatter, say
from draftwood.core.errors import DraftwoodError, DraftwoodWarning

app = typer.Typer(
    help="Faster generation for Hugging Face language models, with the same output.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (generate.generate, chat.chat, serve.serve, batch.batch, bench.bench, profile.profile, explain.explain):
    app.command()(command)
app.command("list")(models.list_models)
app.command()(models.pull)
app.add_typer(train.app, name="train")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(draftwood.__version__)
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    warnings.simplefilter("always", DraftwoodWarning)
    warnings.showwarning = lambda message, *_: say(f"warning: {message}")
    log = logging.getLogger("draftwood")
    log.setLevel(logging.INFO)
    handler = logging.StreamHandler()
    handler.setFormatter(PrintableFormatter())
    log.addHandler(handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(_run(sys.argv[1:] or ["--help"]))


def _run(arguments: list[str]) -> int:
    try:
        status = app(arguments, prog_name="draftwood", standalone_mode=False)
        sys.stdout.flush()
        return int(status or 0)
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # otherwise the flush at exit fails again
        return 1
    except DraftwoodError as error:
        say(f"error: {error}")
    except OSError as error:
        say(f"error: {error}.")
    except Exception as error:
        if type(error).__name__.endswith("MemoryError") or "DefaultCPUAllocator" in str(error):  # PyTorch's too
            say("error: Out of memory. Free some, or use a smaller model, batch, tree or prompt.")
            return 1
        # Typer's usage errors have no public base class.
        if not hasattr(error, "format_message"):
            raise
        where = getattr(getattr(error, "ctx", None), "command_path", "draftwood")
        say(f"error: {error.format_message().rstrip('.')}. See `{where} --help`.")
        return 2
    return 1
