from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Annotated

from typer import Context, Option

from draftwood.cli import options
from draftwood.core.batch import MAX_BATCH
from draftwood.core.errors import DraftwoodError

# Module -> the package that holds it. Naming packages serves users of a clone, a wheel and a git URL alike.
_EXTRAS = {
    "serve": {name: name for name in ("fastapi", "uvicorn", "prometheus_client")},
    "ray": {"ray": '"ray[serve]"'},
}


def require_extra(extra: str) -> None:
    if missing := [package for module, package in _EXTRAS[extra].items() if find_spec(module) is None]:
        raise DraftwoodError(f"This needs the `{extra}` extra. Run `pip install {' '.join(missing)}`.")


def serve(
    context: Context,
    model: options.Model,
    host: Annotated[str, Option(help="The default accepts connections from this machine only.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks any free port.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="DRAFTWOOD_API_KEY", help="Clients must send this key.")] = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="Web pages from this origin may call the server. Repeatable.")
    ] = None,
    name: Annotated[str | None, Option(help="What clients call the model. Default: MODEL.")] = None,
    drafter: options.Drafter = "auto",
    method: options.Method = "auto",
    max_tokens: Annotated[int | None, Option(help="The default for requests that leave it out.")] = None,
    temperature: Annotated[float | None, Option(help="The default for requests that leave it out.")] = None,
    seed: Annotated[int | None, Option(help="The default for requests that leave it out.")] = None,
    thinking: options.Thinking = None,
    split_reasoning: Annotated[
        bool, Option("--split-reasoning", help="Chat completions return reasoning in its own field, not in content.")
    ] = False,
    max_batch: Annotated[int, Option(min=1, max=256, help="The most sequences that decode at once.")] = MAX_BATCH,
    max_queue: Annotated[int, Option(min=0, help="The most sequences that may wait. More get a 503.")] = 1024,
    kv_tokens: options.KvTokens = None,
    prefixes: options.Prefixes = 64,
    drain_seconds: Annotated[int, Option(min=0, help="How long SIGTERM waits for requests in flight.")] = 600,
    replicas: Annotated[int | None, Option(min=1, help="Run this many engines on Ray Serve.")] = None,
    ray_address: Annotated[str | None, Option(help="A Ray cluster for the replicas. Default: a local Ray.")] = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    quantize: options.Quantize = None,
    kv_dtype: options.KvDtype = "auto",
    tensor_parallel_size: options.TensorParallelSize = 1,
    lora: options.Lora = None,
    costs: options.Costs = None,
) -> None:
    """Serve a model with OpenAI's and Anthropic's APIs."""
    if api_key is not None and not api_key.strip():
        raise DraftwoodError("The API key is empty. Give one, or leave --api-key out.")
    replicated = bool(replicas or ray_address)
    if replicated and tensor_parallel_size > 1:
        raise DraftwoodError("A replica has one device, so it takes no --tensor-parallel-size. Leave one out.")
    for extra in ("serve", "ray")[: 1 + replicated]:
        require_extra(extra)

    from draftwood.methods import parse_method
    from draftwood.server.cors import checked_origin
    from draftwood.weights.gguf_location import check_location

    params, loading = options.sampling_params(context), options.load_options(context)
    parse_method(method)  # mistakes show before the slow imports
    check_location(model)
    origins = list(map(checked_origin, allow_origin or ()))
    if ray_address is None:  # a cluster has files and devices of its own
        loading.checked()

    from draftwood.loading.source import ModelSource
    from draftwood.server.replicas import ReplicatedService
    from draftwood.server.requests import RequestDefaults
    from draftwood.server.run import run_server
    from draftwood.server.service import LocalService, ServerConfig, Service

    name, defaults = name or model, RequestDefaults(params, options.template_options(thinking), split_reasoning)
    settings = ServerConfig(model, name, method, loading, max_batch, max_queue, prefixes, defaults, lora)
    start: Callable[[], Service] = partial(LocalService, settings)
    if replicated:
        ModelSource(model, lora=lora)  # a bad model shows before Ray starts
        start = partial(ReplicatedService, settings, replicas or 1, ray_address)
    run_server(start, name, host, port, api_key and api_key.strip(), drain_seconds, origins)
