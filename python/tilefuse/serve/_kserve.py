"""KServe's v2 protocol, the Open Inference Protocol, with its extension for binary tensors."""

from __future__ import annotations

import asyncio
import json
import secrets
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

import tilefuse
from tilefuse._plan import native_plan
from tilefuse._values import Interface, Value
from tilefuse.serve import _tensors
from tilefuse.serve._bodies import Body, check_model
from tilefuse.serve._errors import HttpError

_HEADER_LENGTH = "Inference-Header-Content-Length"
_Size = Annotated[int, Field(ge=0, lt=2**63)]


class InputParameters(Body):
    binary_data_size: _Size | None = None


class Input(Body):
    name: str
    shape: Annotated[list[_Size], Field(max_length=32)]
    datatype: str
    parameters: InputParameters | None = None
    data: list[Any] | None = None


class OutputParameters(Body):
    binary_data: bool | None = None


class Output(Body):
    name: str
    parameters: OutputParameters | None = None


class Parameters(Body):
    binary_data_output: bool = False


class InferenceBody(Body):
    id: str | None = None
    parameters: Parameters | None = None
    inputs: Annotated[list[Input], Field(fail_fast=True)]
    outputs: Annotated[list[Output], Field(fail_fast=True)] | None = None


def _datatype(value: Value) -> str:
    return "BYTES" if value.is_text else _tensors.NAMES[value.dtype]


def _metadata(value: Value) -> dict[str, Any]:
    shape = [size if isinstance(size, int) else -1 for size in value.shape or ()]
    if value.kind == "maps":
        shape = [-1, len(value.keys)]
    return {"name": value.name, "datatype": _datatype(value), "shape": shape}


class KServe:
    def __init__(self, name: str, plan: tilefuse.Plan, session: tilefuse.Session) -> None:
        self._name, self._session = name, session
        interface = Interface(native_plan(plan).model())
        for value in [*interface.inputs, *interface.outputs]:
            if value.kind == "sequence" or not (value.is_text or value.dtype in _tensors.NAMES):
                kind = "a sequence" if value.kind == "sequence" else f"of the type {value.dtype}"
                raise tilefuse.Error(
                    "unsupported", f"{value.name!r} is {kind}, which KServe's protocol lacks"
                )
        self._inputs = {value.name: value for value in interface.inputs}
        self._outputs = {value.name: value for value in interface.outputs}
        # A session does one run at a time. Requests wait here, where a client that leaves is cancelled.
        self._turn = asyncio.Lock()

    def routes(self) -> list[Route]:
        # A name on the hub has a slash.
        model = "/v2/models/{name:path}"
        return [
            Route(f"{model}/infer", self._infer, methods=["POST"]),
            Route(f"{model}/ready", self._ready),
            Route(model, self._describe),
        ]

    async def _ready(self, request: Request) -> Response:
        check_model(request.path_params["name"], self._name)
        return JSONResponse({"name": self._name, "ready": True})

    async def _describe(self, request: Request) -> Response:
        check_model(request.path_params["name"], self._name)
        inputs, outputs = (list(map(_metadata, side.values())) for side in (self._inputs, self._outputs))
        return JSONResponse(
            {"name": self._name, "platform": "tilefuse_plan", "inputs": inputs, "outputs": outputs}
        )

    async def _infer(self, request: Request) -> Response:
        check_model(request.path_params["name"], self._name)
        data = await request.body()
        length = request.headers.get(_HEADER_LENGTH, str(len(data)))
        if not length.isdecimal() or len(length) > 19 or int(length) > len(data):
            raise HttpError(400, f"{_HEADER_LENGTH} is not a length within the body")
        body, feed = await asyncio.to_thread(self._read, data, int(length))
        async with self._turn:
            results = await asyncio.to_thread(self._session.run, feed)
        return await asyncio.to_thread(self._write, body, results)

    def _read(self, data: bytes, header_length: int) -> tuple[InferenceBody, dict[str, NDArray[Any]]]:
        body, rest = InferenceBody.model_validate_json(data[:header_length]), memoryview(data)[header_length:]
        for role, given, known in (
            ("input", body.inputs, self._inputs),
            ("output", body.outputs, self._outputs),
        ):
            names = [tensor.name for tensor in given or ()]
            if len(set(names)) < len(names) or not set(names) <= set(known):
                raise HttpError(400, f"the model's {role}s are {list(known)}, but the request has {names}")
        feed = {}
        for tensor in body.inputs:
            size = tensor.parameters.binary_data_size if tensor.parameters else None
            try:
                if tensor.datatype != (datatype := _datatype(self._inputs[tensor.name])):
                    raise ValueError(f"it is {tensor.datatype}, but the model takes {datatype}")
                if size is None and tensor.data is not None:
                    feed[tensor.name] = _tensors.from_json(tensor.data, datatype, tensor.shape)
                elif size is not None and tensor.data is None and size <= len(rest):
                    feed[tensor.name], rest = (
                        _tensors.from_bytes(rest[:size], datatype, tensor.shape),
                        rest[size:],
                    )
                else:
                    raise ValueError("it needs either data, or a binary_data_size within the body")
            except (ValueError, OverflowError) as error:
                raise HttpError(400, f"input {tensor.name!r} of the shape {tensor.shape}: {error}") from error
        if rest:
            raise HttpError(400, f"the last {len(rest)} bytes of the body belong to no input")
        return body, feed

    def _write(self, body: InferenceBody, results: dict[str, Any]) -> Response:
        usual = body.parameters is not None and body.parameters.binary_data_output
        wanted = {one.name: one.parameters and one.parameters.binary_data for one in body.outputs or ()}
        outputs, binary = [], []
        for name, is_binary in (wanted or dict.fromkeys(results)).items():
            value, array = self._outputs[name], results[name]
            if array is None:
                continue
            if value.kind == "maps":  # As the table that ZipMap was given.
                array = np.array([list(row.values()) for row in array], value.dtype).reshape(
                    -1, len(value.keys)
                )
            fields = {"name": name, "datatype": _datatype(value), "shape": array.shape}
            if usual if is_binary is None else is_binary:
                binary.append(_tensors.to_bytes(array))
                fields["parameters"] = {"binary_data_size": len(binary[-1])}
            else:
                try:
                    fields["data"] = _tensors.to_json(array)
                except ValueError as error:
                    raise HttpError(400, f"output {name!r}: {error}") from error
            outputs.append(fields)
        identifier = secrets.token_hex(12) if body.id is None else body.id
        header = json.dumps({"model_name": self._name, "id": identifier, "outputs": outputs}).encode()
        if not binary:
            return Response(header, media_type="application/json")
        lengths = {_HEADER_LENGTH: str(len(header))}
        return Response(b"".join([header, *binary]), headers=lengths, media_type="application/octet-stream")
