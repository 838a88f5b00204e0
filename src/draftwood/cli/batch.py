"""`draftwood batch`."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from draftwood.cli import options
from draftwood.cli.options import Shared, with_shared
from draftwood.cli.prompt import read_schema
from draftwood.cli.serve import require_extra
from draftwood.cli.terminal import progress, say
from draftwood.core.batch import MAX_BATCH
from draftwood.core.errors import DraftwoodError
from draftwood.core.files import expanded, require_writable
from draftwood.core.params import SamplingParams, with_defaults
from draftwood.loading.options import LoadOptions

if TYPE_CHECKING:
    from draftwood.batch.run import Answer
    from draftwood.loading.source import ModelSource

_ROWS_PER_PLACE = 2  # in flight, for each place in the batch, so that a free place is filled at once


@with_shared(*options.ANSWERING, "raw", "kv_tokens", "prefixes")
def batch(
    shared: Shared,
    prompts: Annotated[
        Path, Argument(metavar="INPUT", help="Prompts as for bench, or OpenAI's batch JSONL. - is stdin.")
    ],
    out: Annotated[Path, Option("--out", "-o", help="Gets a line of JSON for each prompt, as its answer finishes.")],
    schema: options.Schema = None,
    max_batch: options.MaxBatch = MAX_BATCH,
    system: Annotated[str | None, Option(help="A system message, for the prompts that have none.")] = None,
    prefixes: options.Prefixes = 64,
) -> None:
    """Answer a file of prompts. The same command continues a job that was stopped."""
    params = shared.sampling_params()
    if schema is not None:
        params = replace(params, structured_outputs=read_schema(schema))
    loading = shared.load_options().checked()
    prompts, out = expanded(prompts), expanded(out)
    require_writable(out, inputs=[prompts])

    import asyncio

    from draftwood.batch.input import batch_input
    from draftwood.batch.results import open_results
    from draftwood.batch.run import answer_rows
    from draftwood.methods import parse_method

    parse_method(shared.method)
    with batch_input(prompts) as given:
        if given.is_openai:
            require_extra("serve")
            if shared.raw or schema is not None or system is not None:
                raise DraftwoodError(
                    "OpenAI's lines set their own messages and format. Leave out --raw, --schema and --system."
                )
        source = shared.open_model()
        with open_results(out, given.count, {"input": given.digest} | _identity(shared, source, params)) as results:
            source.tokenizer.now = results.started
            if missing := given.count - results.done:
                if results.done:
                    say(f"Continuing: {results.done:,} of {given.count:,} are done.")
                answering = _requests if given.is_openai else _prompts
                with answering(shared, source, loading, params, max_batch) as answer:
                    started = time.monotonic()
                    with progress("Answering", given.count, results.done) as advance:
                        asyncio.run(answer_rows(given.rows(), results, answer, _ROWS_PER_PLACE * max_batch, advance))
                    say(f"{missing:,} rows took {time.monotonic() - started:,.1f} s.")
            say(f"{out} has all {given.count:,} rows, {results.failed:,} of them with an error.")


def _identity(shared: Shared, source: "ModelSource", params: SamplingParams) -> dict[str, Any]:
    """What the answers depend on. The drafter, the method and the sizes of caches and batches do not count."""
    from draftwood.weights.checkpoint import defining_files, sampled_digest

    tokenizer = source.tokenizer
    template = hashlib.sha256(ascii([tokenizer.chat_template, tokenizer.system_prompt]).encode()).hexdigest()
    identity = {"model": sampled_digest(defining_files(source.files)), "chat_template": template}
    identity |= {name: getattr(shared, name) for name in ("system", "thinking", "raw", "dtype", "quantize", "kv_dtype")}
    return identity | {"max_model_len": shared.max_model_len or None} | asdict(with_defaults(params, source.defaults))


@contextmanager
def _prompts(
    shared: Shared, source: "ModelSource", loading: LoadOptions, params: SamplingParams, max_batch: int
) -> Iterator["Answer"]:
    from draftwood.batch.run import PromptAnswers, PromptSettings
    from draftwood.engine.driver import Driver
    from draftwood.loading.loaded import LoadedModel
    from draftwood.methods import parse_method

    method = parse_method(shared.method)
    loaded = LoadedModel(source, [method], loading)
    driver = Driver(loaded.engine(method, max_batch))
    if shared.prefixes:
        driver.engine.reuse_prefixes(shared.prefixes)
    yield PromptAnswers(loaded, driver, PromptSettings(params, shared.system, shared.raw, shared.template_options))


@contextmanager
def _requests(
    shared: Shared, source: "ModelSource", loading: LoadOptions, params: SamplingParams, max_batch: int
) -> Iterator["Answer"]:
    from draftwood.batch.openai import answer_request
    from draftwood.server import limits
    from draftwood.server.requests import RequestDefaults
    from draftwood.server.service import LocalService, ServerConfig

    max_queue = _ROWS_PER_PLACE * max_batch * limits.CHOICES
    defaults = RequestDefaults(params, shared.template_options)
    model = shared.model
    config = ServerConfig(model, model, shared.method, loading, max_batch, max_queue, shared.prefixes, defaults)
    with closing(LocalService(config, source=source)) as service:
        yield partial(answer_request, service)
