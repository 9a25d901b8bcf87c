"""Starts `tilefuse serve` on the loopback address, for tests to talk to."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time

import httpx
import tilefuse

from tests.command.launchers import HANG_SECONDS, MPI_VARIABLES
from tests.python.byte_tokenizer import TOOL_TAGS, TOOL_TEMPLATE, byte_tokenizer, save_tokenizer
from tests.python.common import DECODER

SERVE = sys.executable, "-m", "tilefuse.serve"
# Its reply would take far longer than any test.
ENDLESS = {"prompt": "Hi", "max_tokens": 100_000, "allowed_token_ids": [97]}


def save_tiny_plan(folder, **options):
    """A decoder with random weights, whose tokens are bytes."""
    files = {"tokenizer.json": byte_tokenizer(TOOL_TAGS).to_str()}
    tokenizer = save_tokenizer(folder / "tokenizer", files, eos_token="</s>", chat_template=TOOL_TEMPLATE)
    tilefuse.compile(DECODER, paged_kv=True, tokenizer=tokenizer, **options).save(folder / "tiny.plan")
    return folder / "tiny.plan"


def wait_until(condition):
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def events_of(response):
    """The data of a stream's events, as they come."""
    for line in response:
        if line.startswith(b"data: "):
            yield None if line.strip() == b"data: [DONE]" else json.loads(line[6:])


class Endpoint:
    def __init__(self, url):
        self.url, self.address = url, url.removeprefix("http://")
        self.http = httpx.Client(base_url=url, timeout=HANG_SECONDS, trust_env=False)

    def openai(self, key="none"):
        import openai

        client = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=client)

    def complete(self, **body):
        response = self.http.post("/v1/completions", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    @contextlib.contextmanager
    def sending(self, body, path="/v1/completions"):
        """Gives the connection before any answer has come. Leaving hangs up."""
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=HANG_SECONDS)) as connection:
            connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body))
            yield connection

    def metric(self, name):
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.http.get("/metrics").text)
        [value] = (sample.value for family in families for sample in family.samples if sample.name == name)
        return value

    def wait_until_idle(self):
        names = "requests_open", "requests_running", "requests_waiting", "kv_blocks_in_use"
        wait_until(lambda: not any(self.metric(f"tilefuse_{name}") for name in names))


class Server(Endpoint):
    def __init__(self, process, errors):
        self.process, self._errors = process, errors
        line = process.stdout.readline()
        assert line.startswith("Serving "), self.log()
        super().__init__(re.search(r"http://\S+", line)[0])

    def log(self):
        return os.pread(self._errors.fileno(), 1 << 20, 0).decode(errors="replace")

    def status(self):
        return self.process.wait(HANG_SECONDS)


@contextlib.contextmanager
def serving(*words, launcher=(), **variables):
    words = [*launcher, *SERVE, *map(str, words), "--port", "0", "--threads", "1"]
    environment = {**os.environ, **MPI_VARIABLES, "TILEFUSE_API_KEY": "", **variables}
    options = {"env": environment, "stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryFile() as errors, subprocess.Popen(words, stderr=errors, **options) as process:
        try:
            server = Server(process, errors)
            with contextlib.closing(server.http):
                yield server
            assert "Traceback" not in server.log() and "a request failed" not in server.log(), server.log()
        finally:
            process.terminate()


def refusal(*words, launcher=()):
    """What a server that does not start says."""
    environment = {**os.environ, **MPI_VARIABLES, "TILEFUSE_API_KEY": ""}
    words = [*launcher, *SERVE, "--port", "0", *map(str, words)]
    result = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=HANG_SECONDS)
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    return result.stderr
