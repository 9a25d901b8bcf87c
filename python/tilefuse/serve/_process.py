"""The life of the server's process: listening, draining and ending."""

from __future__ import annotations

import argparse
import os
import signal
import socket
import sys
from collections.abc import Callable

import uvicorn
import uvloop  # asyncio's own loop allocates 256 kB for each read, which fragments the heap.
from starlette.routing import Route

from tilefuse import Communicator, Error, Generator, Session
from tilefuse._terminal import note
from tilefuse.serve._app import make_router, page_routes, refused_route
from tilefuse.serve._completions import Completions
from tilefuse.serve._embeddings import Embeddings
from tilefuse.serve._encoder import Encoder, takes_text
from tilefuse.serve._engine import Engine
from tilefuse.serve._flags import KEY_VARIABLE
from tilefuse.serve._guard import Access, Guard, is_loopback
from tilefuse.serve._kserve import KServe
from tilefuse.serve._loading import Model, load_model
from tilefuse.serve._metrics import Metrics
from tilefuse.serve._ranks import Leader, follow
from tilefuse.text._requests import RequestBuilder

_SIGNALS = signal.SIGTERM, signal.SIGINT
# Longer than load balancers keep an idle connection, so that none is closed as they send on it.
_KEEP_ALIVE_SECONDS = 75


def serve(arguments: argparse.Namespace) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # A client that leaves must not end the process.
    if not Communicator.is_under_launcher():
        _lead(arguments, None)
        return
    communicator = Communicator.for_mpi()
    try:
        if communicator.rank == 0:
            _lead(arguments, communicator)
        else:
            generator = _generator(load_model(arguments), arguments, communicator)
            _on_signals(signal.SIG_IGN)  # Rank 0 needs this one while it drains.
            follow(generator, communicator)
    except Exception as error:
        communicator.abort(str(error))
        note(f"tilefuse: error: {error}")
        os._exit(1)  # Ending MPI in the usual way would wait for ranks that are gone.


def _lead(arguments: argparse.Namespace, communicator: Communicator | None) -> None:
    # Loading may take minutes, so an address that cannot be had is reported first.
    with _bind(arguments) as listener:
        model, metrics = load_model(arguments), Metrics()
        if not (model.plan.generates or communicator):
            uvloop.run(
                _listen(listener, model, _inference_routes(model, arguments, metrics), metrics, arguments)
            )
            return
        generator = _generator(model, arguments, communicator)
        leader = communicator and Leader(generator, communicator)
        engine = Engine(leader or generator, metrics)
        completions = Completions(model.name, generator, RequestBuilder(generator, model.files), engine)
        uvloop.run(
            _listen(listener, model, [*completions.routes(), *page_routes()], metrics, arguments, engine)
        )
        if engine.failure:
            raise engine.failure
        if leader:
            leader.dismiss()


def _bind(arguments: argparse.Namespace) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            arguments.host or None, arguments.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        if not (is_loopback(str(address[0])) or arguments.api_key):
            problem = f"{arguments.host!r} is not a loopback address, so listening there needs an API key"
            raise Error("invalid_argument", f"{problem}: set {KEY_VARIABLE}")
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise Error("io", f"cannot listen on {arguments.host}, port {arguments.port}: {error}") from error
    return listener


def _generator(model: Model, arguments: argparse.Namespace, communicator: Communicator | None) -> Generator:
    if not model.plan.generates:
        raise Error("unsupported", "under mpirun, only a plan that generates text is served")
    if communicator and communicator.size != model.plan.ranks:
        problem = f"the plan is for {model.plan.ranks} ranks, but is run on {communicator.size}"
        raise Error("invalid_argument", problem)
    return Generator(
        model.plan,
        threads=arguments.threads,
        kv_blocks=arguments.kv_blocks,
        kv_block_size=arguments.kv_block_size,
        max_sequences=arguments.max_sequences,
        prompt_chunk=arguments.prompt_chunk,
        speculate=arguments.speculate,
        prefix_cache=not arguments.no_prefix_cache,
        communicator=communicator,
    )


def _inference_routes(model: Model, arguments: argparse.Namespace, metrics: Metrics) -> list[Route]:
    session = Session(model.plan, threads=arguments.threads)
    routes = KServe(model.name, model.plan, session).routes()
    if model.pooling:
        encoder = Encoder(model.plan, session, model.files, model.pooling)
        return [*Embeddings(model.name, encoder, metrics).routes(), *routes]
    if takes_text(model.plan):
        reason = "the model does not say how to pool its embeddings; for /v1/embeddings, start with --pooling"
        note(f"tilefuse: note: {reason}")
        routes.append(refused_route("/v1/embeddings", reason))
    return routes


async def _listen(
    listener: socket.socket,
    model: Model,
    routes: list[Route],
    metrics: Metrics,
    arguments: argparse.Namespace,
    engine: Engine | None = None,
) -> None:
    """Until a signal or the engine's failure, and then until the open requests have ended."""
    hosts = {name.lower() for name in (arguments.host, *arguments.allow_host)}
    access = Access(arguments.api_key, hosts, arguments.max_requests, arguments.max_body_bytes)
    config = uvicorn.Config(
        Guard(make_router(model.name, routes, metrics), access, metrics),
        lifespan="off",
        ws="none",
        log_level="error",
        access_log=False,  # A URL may hold a prompt.
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=arguments.drain_seconds,
    )
    server = uvicorn.Server(config)

    def drain(*_: object) -> None:
        server.should_exit = True

    # uvicorn raises its signal again when it has drained, which would end the process with that status.
    _on_signals(drain)
    # The engine's thread waits this long for the GIL after each step, while another renders a template.
    sys.setswitchinterval(0.0005)
    listener.listen(config.backlog)
    host, port = listener.getsockname()[:2]
    print(f"Serving {model.name} at http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
    if engine:
        engine.start(on_failure=drain)
    try:
        await server.serve([listener])
    finally:
        if engine:
            engine.stop()


def _on_signals(handler: Callable[..., None] | signal.Handlers) -> None:
    for number in _SIGNALS:
        signal.signal(number, handler)
