"""`draftwood serve`."""

import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Annotated

from typer import Option

from draftwood.cli import options
from draftwood.cli.options import Shared, with_shared
from draftwood.core.batch import MAX_BATCH
from draftwood.core.errors import DraftwoodError
from draftwood.core.startup import starting

# Module -> the package that holds it. Naming packages serves users of a clone, a wheel and a git URL alike.
_EXTRAS = {
    "serve": {name: name for name in ("fastapi", "uvicorn", "prometheus_client")},
    "ray": {"ray": '"ray[serve]"'},
}


def require_extra(extra: str) -> None:
    if missing := [package for module, package in _EXTRAS[extra].items() if find_spec(module) is None]:
        raise DraftwoodError(f"This needs the `{extra}` extra. Run `pip install {' '.join(missing)}`.")


@with_shared(*options.LOADING, "costs")
def serve(
    shared: Shared,
    host: Annotated[str, Option(help="The default accepts connections from this machine only.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks any free port.")] = 8000,
    api_key: Annotated[
        list[str] | None, Option(help="Clients must send this key. Repeatable. Default: DRAFTWOOD_API_KEY.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Clients may reach the server by this host name. Repeatable.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="Web pages from this origin may call the server. Repeatable.")
    ] = None,
    name: Annotated[list[str] | None, Option(help="What clients call the model. Repeatable. Default: MODEL.")] = None,
    drafter: options.Drafter = "auto",
    method: options.Method = "auto",
    max_tokens: Annotated[int | None, Option(help="The default for requests that leave it out.")] = None,
    temperature: Annotated[float | None, Option(help="The default for requests that leave it out.")] = None,
    seed: Annotated[int | None, Option(help="The default for requests that leave it out.")] = None,
    thinking: options.Thinking = None,
    split_reasoning: Annotated[
        bool, Option("--split-reasoning", help="Chat completions return reasoning in its own field, not in content.")
    ] = False,
    max_batch: options.MaxBatch = MAX_BATCH,
    max_queue: Annotated[int, Option(min=0, help="The most sequences that may wait. More get a 503.")] = 1024,
    kv_tokens: options.KvTokens = None,
    prefixes: options.Prefixes = 64,
    drain_seconds: Annotated[int, Option(min=0, help="How long SIGTERM waits for requests in flight.")] = 600,
    replicas: Annotated[int | None, Option(min=1, help="Run this many engines on Ray Serve.")] = None,
    ray_address: Annotated[str | None, Option(help="A Ray cluster for the replicas. Default: a local Ray.")] = None,
) -> None:
    """Serve a model with OpenAI's and Anthropic's APIs, and a chat page."""
    # Typer would split the variable at its spaces.
    keys = [key.strip() for key in api_key or filter(None, [os.environ.get("DRAFTWOOD_API_KEY")])]
    if not all(keys):
        raise DraftwoodError("The API key is empty. Give one, or leave --api-key out.")
    replicated = bool(replicas or ray_address)
    if replicated and shared.tensor_parallel_size > 1:
        raise DraftwoodError("A replica has one device, so it takes no --tensor-parallel-size. Leave one out.")
    require_extra("serve")
    if replicated:
        require_extra("ray")

    from draftwood.methods import parse_method
    from draftwood.server.access import checked_host, checked_origin
    from draftwood.text.templates.given import read_template
    from draftwood.weights.names import check_location

    params = shared.sampling_params()
    loading = shared.load_options()
    parse_method(method)  # mistakes show before the slow imports
    check_location(shared.model)
    template = None if shared.chat_template is None else read_template(shared.chat_template)
    origins = list(map(checked_origin, allow_origin or ()))
    hosts = list(map(checked_host, allow_host or ()))
    if ray_address is None:  # a cluster has files and devices of its own
        loading.checked()

    with starting():
        from draftwood.server.replicas import ReplicatedService
        from draftwood.server.requests import RequestDefaults
        from draftwood.server.run import Access, run_server
        from draftwood.server.service import LocalService, ServerConfig, Service

    names = [each or shared.model for each in name or [shared.model]]
    defaults = RequestDefaults(params, shared.template_options, split_reasoning)
    files = shared.lora, shared.revision, template
    settings = ServerConfig(shared.model, names[0], method, loading, max_batch, max_queue, prefixes, defaults, *files)
    start: Callable[[], Service] = partial(LocalService, settings)
    if replicated:
        shared.open_model()  # a bad model shows before Ray starts
        start = partial(ReplicatedService, settings, replicas or 1, ray_address)
    run_server(start, names, host, port, Access(keys, origins, hosts), drain_seconds)
