"""Refusals and failures, in the form of the protocol that a path belongs to."""

from __future__ import annotations

import sys
import traceback
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from tilefuse._error import Error

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class HttpError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        # A message may quote the request, which may be long or hold half of a surrogate pair.
        super().__init__(message[:1000].encode(errors="replace").decode())
        self.status, self.param, self.code = status, param, code

    def in_openai_form(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self, path: str) -> Response:
        body = {"error": str(self)} if is_kserve(path) else self.in_openai_form()
        return JSONResponse(body, self.status, _HEADERS.get(self.status))


def is_kserve(path: str) -> bool:
    return path == "/v2" or path.startswith("/v2/")


def http_error(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, HTTPException):
        return HttpError(error.status_code, error.detail)
    if isinstance(error, ValidationError):
        return _invalid_body(error)
    if isinstance(error, Error):
        return HttpError(400 if error.kind in ("invalid_argument", "unsupported") else 500, str(error))
    # Its message may quote a prompt, so the log gets only its type and place.
    frames = "".join(traceback.format_tb(error.__traceback__))
    print(f"tilefuse: a request failed with {type(error).__name__}\n{frames}", end="", file=sys.stderr)
    return HttpError(500, f"the server failed on this request, with {type(error).__name__}")


def _invalid_body(error: ValidationError) -> HttpError:
    # Each alternative of a union reports a fault. The intended one has the right type, or gets furthest.
    faults = error.errors(include_url=False, include_input=False)
    fault = max(faults, key=lambda one: (not one["type"].endswith("_type"), len(one["loc"])))
    # Besides fields and indices, a location holds the names of those alternatives.
    parts = [str(part) for part in fault["loc"] if "[" not in str(part) and part not in ("str", "int")]
    param = ".".join(parts)[:200] or None
    if fault["type"] == "extra_forbidden":
        return HttpError(400, f"{param} is not supported", param=param, code="unsupported_parameter")
    return HttpError(400, f"{param or 'the body'}: {fault['msg']}", param=param)
