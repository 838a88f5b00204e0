"""Several engines on Ray Serve. The routes, key and limits stay in this process, which calls them by handle."""

import asyncio
import logging
import os
import secrets
import site
import tempfile
import threading
import time
import warnings
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing, suppress
from dataclasses import replace
from importlib import import_module
from ipaddress import ip_address
from logging.handlers import QueueHandler
from os.path import expanduser
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import psutil
from huggingface_hub.constants import HF_HOME
from prometheus_client import Metric

from draftwood.backends.machine import usable_cores
from draftwood.core.errors import DraftwoodError, brief
from draftwood.core.files import cache_folder
from draftwood.server.errors import ApiError, no_engine, overloaded
from draftwood.server.service import AnyRequest, LocalService, ServerConfig
from draftwood.server.wire import Json

_REPORT_SECONDS = 1.0
_SILENT_SECONDS = 10.0  # a replica that has not reported for this long is taken to be gone
_UNLIMITED = 10**6  # each replica enforces its own queue limit
_MAX_LINES = 1000  # of the replicas' logs, buffered until they are relayed

log = logging.getLogger("draftwood")


def _confine_local_ray(home: Path, threads: int) -> None:
    """Set the environment so that a local Ray listens on loopback only, and contacts nobody.

    Even with its reports off, Ray asks the clouds' metadata addresses where it runs, unless it finds a cluster's
    config in the home folder. So it gets a home of its own, and our caches in the real one are named explicitly.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # despite its name, this works on every system
        RAY_USAGE_STATS_ENABLED="0",
        DRAFTWOOD_THREADS=str(threads),
        OMP_NUM_THREADS=str(threads),
        DRAFTWOOD_CACHE=str(cache_folder()),
        HF_HOME=HF_HOME,
        PYTHONUSERBASE=site.getuserbase(),
        HOME=str(home),
    )


def _confine_replica() -> None:
    """Serve opens a gRPC port for calls between replicas on every interface, and has no setting against it.

    So in a replica's process, gRPC's servers bind to loopback instead. `_require_loopback` checks the result.
    """

    def on_loopback(add_port: Callable[..., int]) -> Callable[..., int]:
        return lambda server, address, *rest: add_port(server, address.replace("[::]", "127.0.0.1"), *rest)

    for server in import_module("grpc.aio").Server.__subclasses__():
        server.add_insecure_port = on_loopback(server.add_insecure_port)
        server.add_secure_port = on_loopback(server.add_secure_port)


def _require_loopback(processes: Iterable[psutil.Process]) -> None:
    """Whoever reaches a port of Ray's can run code there. Another version of Ray may ignore what confines this one."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for listener in (each.laddr for each in process.net_connections() if each.status == psutil.CONN_LISTEN):
                address = ip_address(listener.ip)
                if not (getattr(address, "ipv4_mapped", None) or address).is_loopback:
                    raise DraftwoodError(
                        f"The local Ray listens on {listener.ip} port {listener.port}, which other machines may reach, "
                        "so it was stopped. Install Ray 2.61, or start Ray yourself and give --ray-address."
                    )


class StatusBoard:
    """An actor that holds each replica's latest metrics, its log lines, its context and any start-up failure."""

    def __init__(self) -> None:
        self._reports: dict[str, tuple[float, list[Metric]]] = {}
        self._failure: str | None = None
        self._contexts: set[int] = set()
        self._lines: deque[str] = deque(maxlen=_MAX_LINES)

    def report(self, replica: str, metrics: list[Metric], lines: list[str]) -> None:
        self._reports[replica] = time.monotonic(), metrics
        self._lines += (f"[{replica}] {line}" for line in lines)

    def take_lines(self) -> list[str]:
        return [self._lines.popleft() for _ in range(len(self._lines))]

    def recent(self) -> dict[str, list[Metric]]:
        oldest = time.monotonic() - _SILENT_SECONDS
        self._reports = {replica: report for replica, report in self._reports.items() if report[0] > oldest}
        return {replica: metrics for replica, (_, metrics) in self._reports.items()}

    def count(self) -> int:
        return len(self.recent())

    def add_context(self, context: int) -> None:
        self._contexts.add(context)

    def shortest_context(self) -> int:
        """Replicas with different amounts of free memory can differ."""
        return min(self._contexts)

    def failure(self, message: str | None = None) -> str | None:
        self._failure = message or self._failure
        return self._failure


class Replica:
    async def __init__(self, config: ServerConfig, sharers: int, local: bool, board: Any) -> None:  # type: ignore[misc]
        if local:
            _confine_replica()
        self._board = board
        self._records = SimpleQueue[logging.LogRecord]()
        log.setLevel(logging.INFO)
        log.addHandler(QueueHandler(self._records))
        warnings.showwarning = lambda message, *_: log.warning("warning: %s", message)
        try:
            self._service = await asyncio.to_thread(LocalService, config, sharers)
        except DraftwoodError as error:
            await board.failure.remote(str(error))
            raise
        self._name = f"{os.uname().nodename}:{os.getpid()}"
        await board.add_context.remote(self._service.context)
        await self._report()
        self._reporter = asyncio.create_task(self._keep_reporting())

    async def answer(self, body: AnyRequest) -> AsyncGenerator[list[Json] | ApiError, None]:
        try:
            async with aclosing(self._service.answer(body)) as answer:
                async for events in answer:
                    yield events
        except ApiError as error:  # yielded, since Ray logs what is raised and the message can quote a request
            yield error

    async def check_health(self) -> None:
        if not await self._service.healthy():
            raise RuntimeError("the engine has stopped")

    async def _report(self) -> None:
        lines = [self._records.get().getMessage() for _ in range(self._records.qsize())]
        await self._board.report.remote(self._name, await self._service.metrics(), lines)

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            with suppress(Exception):  # the board may be restarting
                await self._report()


class ReplicatedService:
    def __init__(self, config: ServerConfig, replicas: int, address: str | None) -> None:
        self._home = tempfile.TemporaryDirectory(prefix="draftwood-")
        self._relay = threading.Thread(target=self._keep_relaying, daemon=True)
        self._closing = threading.Event()
        if address is None:
            options = replace(config.options, drafter=expanduser(str(config.options.drafter)))  # noqa: PTH111
            lora = config.lora and expanduser(config.lora)  # noqa: PTH111
            config = replace(config, model=expanduser(config.model), options=options, lora=lora)  # noqa: PTH111
            _confine_local_ray(Path(self._home.name), max(1, usable_cores() // replicas))
        # Under `uv run`, Ray would ship and install this folder.
        os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
        import ray  # reads the environment as it loads
        from ray import serve

        self._ray, self._serve = ray, serve
        self._app = f"draftwood-{secrets.token_hex(4)}"
        quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        resources: dict[str, Any] = {"num_cpus": 1}
        try:
            if address is None:
                ray.init("local", num_cpus=replicas, include_dashboard=False, object_store_memory=2**28, **quiet)
            else:
                ray.init(address, **quiet)
                cores = ray.cluster_resources().get("CPU", 0)
                smallest = min(
                    node["Resources"]["CPU"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")
                )
                threads = max(1, int(min(smallest, cores // replicas)))
                resources = {"num_cpus": threads, "runtime_env": {"env_vars": {"DRAFTWOOD_THREADS": str(threads)}}}
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise DraftwoodError(f"Cannot start or reach Ray: {brief(error)}. Check --ray-address.") from error
        try:
            self._deploy(config, replicas, resources, local=address is None)
        except BaseException:
            self.close()
            raise

    def _deploy(self, config: ServerConfig, replicas: int, resources: dict[str, Any], local: bool) -> None:
        ray, serve = self._ray, self._serve
        sharers = replicas if local else 1
        available = ray.cluster_resources()
        if config.options.device != "cpu" and available.get("GPU"):
            resources, sharers = resources | {"num_gpus": 1}, 1
        for kind, each in (("CPU", resources["num_cpus"]), ("GPU", resources.get("num_gpus", 0))):
            if available.get(kind, 0) < replicas * each:
                raise DraftwoodError(
                    f"Ray has {available.get(kind, 0):g} {kind}s for {replicas} replicas. Ask for fewer."
                )
        self._board = ray.remote(num_cpus=0, max_restarts=-1)(StatusBoard).remote()
        logs = {"log_level": "ERROR", "enable_access_log": False}
        serve.start(proxy_location="Disabled", logging_config=logs)
        deployment = serve.deployment(
            Replica,
            num_replicas=replicas,
            ray_actor_options=resources,
            max_ongoing_requests=_UNLIMITED,
            max_queued_requests=config.max_batch + config.max_queue,
            max_constructor_retry_count=2,
            health_check_period_s=2,
            graceful_shutdown_wait_loop_s=0.1,
            logging_config=logs,
        )
        try:
            handle = serve.run(deployment.bind(config, sharers, local, self._board), name=self._app, route_prefix=None)
        except RuntimeError as error:
            failure = ray.get(self._board.failure.remote())
            raise DraftwoodError(failure or f"The replicas did not start: {brief(error)}. See Ray's logs.") from error
        if local:  # this process's own port does not listen yet
            _require_loopback([psutil.Process(), *psutil.Process().children(recursive=True)])
        self._handle = handle.options(stream=True)
        self.context: int = ray.get(self._board.shortest_context.remote())
        self._relay_lines()
        self._relay.start()

    def _keep_relaying(self) -> None:
        while not self._closing.wait(_REPORT_SECONDS):
            self._relay_lines()

    def _relay_lines(self) -> None:
        """Our own log lines only. Ray's could quote a request."""
        with suppress(self._ray.exceptions.RayError):  # the board may be restarting
            for line in self._ray.get(self._board.take_lines.remote(), timeout=_SILENT_SECONDS):
                log.info("%s", line)

    async def answer(self, body: AnyRequest) -> AsyncGenerator[list[Json], None]:
        if not await self.healthy():  # or Serve would hold the request until a replica came
            raise no_engine()
        call = self._handle.answer.remote(body)
        try:
            async for events in call:
                if isinstance(events, ApiError):
                    raise events
                yield events
        except self._serve.exceptions.BackPressureError as error:
            raise overloaded() from error
        except (self._ray.exceptions.RayError, self._serve.exceptions.RayServeException) as error:
            raise ApiError(
                503, "The replica that had this request was lost. Send it again.", code="replica_lost"
            ) from error
        finally:
            call.cancel()

    async def healthy(self) -> bool:
        return bool(await self._ask(self._board.count))

    async def metrics(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for replica, families in (await self._ask(self._board.recent)).items():
            for family in families:
                into = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                into.samples += [each._replace(labels=each.labels | {"replica": replica}) for each in family.samples]
        return merged.values()

    async def _ask(self, method: Any) -> Any:
        try:
            return await method.remote()
        except self._ray.exceptions.RayError as error:
            raise no_engine() from error

    def close(self) -> None:
        self._closing.set()
        if self._relay.is_alive():
            self._relay.join()
        try:
            if hasattr(self, "_board"):
                self._serve.delete(self._app)
        finally:
            self._ray.shutdown()
            self._home.cleanup()
