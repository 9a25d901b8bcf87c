"""The same light client for every server: it shares the cores with them, so it parses as little as it can."""

from __future__ import annotations

import http.client
import json
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

# SmolLM2's control tokens. Without them, every reply has the length that was asked for.
BANNED = dict.fromkeys(range(17), -100)
TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class Timing:
    first_token_seconds: float
    seconds: float


def complete(port: int, prompt: Sequence[int], new_tokens: int) -> Timing:
    """One streamed completion, by the likeliest tokens."""
    body = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "logit_bias": BANNED}
    data = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}})
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)) as connection:
        start = time.perf_counter()
        connection.request("POST", "/v1/completions", data, {"Content-Type": "application/json"})
        response = connection.getresponse()
        first_line = next((line for line in response if line.startswith(b"data: ")), b"")
        first_token = time.perf_counter()
        text = first_line + response.read()
        end = time.perf_counter()
    events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith(b"data: {")]
    usage = events[-1].get("usage") if events else None
    if not usage or (usage["prompt_tokens"], usage["completion_tokens"]) != (len(prompt), new_tokens):
        raise RuntimeError(f"the server on port {port} did not do what was asked: {text[-500:]!r}")
    return Timing(first_token - start, end - start)


def is_ready(port: int) -> bool:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False
