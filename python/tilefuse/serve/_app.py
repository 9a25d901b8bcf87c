"""The routes that every server has."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from importlib import resources

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router

import tilefuse
from tilefuse.serve._bodies import check_model
from tilefuse.serve._errors import HttpError
from tilefuse.serve._metrics import Metrics

_PAGE = {
    "/": ("index.html", "text/html"),
    "/chat.js": ("chat.js", "text/javascript"),
    "/chat.css": ("chat.css", "text/css"),
}


def _get(path: str, respond: Callable[[Request], Response]) -> Route:
    async def endpoint(request: Request) -> Response:
        return respond(request)

    return Route(path, endpoint)


def _constant(path: str, body: object) -> Route:
    return _get(path, lambda _: JSONResponse(body))


def page_routes() -> list[Route]:
    def route(path: str, name: str, media_type: str) -> Route:
        content = (resources.files("tilefuse.serve") / "page" / name).read_bytes()
        return _get(path, lambda _: Response(content, media_type=media_type))

    return [route(path, *file) for path, file in _PAGE.items()]


def refused_route(path: str, reason: str) -> Route:
    async def endpoint(_: Request) -> Response:
        raise HttpError(400, reason)

    return Route(path, endpoint, methods=["POST"])


def make_router(name: str, own_routes: Sequence[Route], metrics: Metrics) -> Router:
    model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "tilefuse"}

    def describe(request: Request) -> Response:
        check_model(request.path_params["name"], name)
        return JSONResponse(model)

    async def unknown(request: Request) -> Response:
        paths = ", ".join(route.path_format for route in own_routes if "POST" in route.methods)
        raise HttpError(
            404, f"there is no {request.method} {request.scope['path']}; this model takes POST {paths}"
        )

    server = {"name": "tilefuse", "version": tilefuse.__version__, "extensions": ["binary_tensor_data"]}
    routes = [
        *own_routes,
        _constant("/health", {"status": "ok"}),
        _get(
            "/metrics", lambda _: Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)
        ),
        _constant("/v1/models", {"object": "list", "data": [model]}),
        _get("/v1/models/{name:path}", describe),
        _constant("/v2", server),
        _constant("/v2/health/live", {"live": True}),
        _constant("/v2/health/ready", {"live": True, "ready": True}),
        Route("/{rest:path}", unknown, methods=["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]),
    ]
    return Router(routes, redirect_slashes=False)
