"""Who may ask, how much, and what is written down."""

import contextlib
import http.client
import socket

import openai
import pytest

from tests.real.serving.server import refusal, serving

SECRET = "a secret of the user's"


def test_it_listens_on_loopback_and_elsewhere_only_with_a_key(server):
    assert server.url.startswith("http://127.0.0.1:")
    # The address is refused before the model is looked for, and before anything is bound.
    for host in "0.0.0.0", "::", "":
        assert "needs an API key" in refusal("absent.plan", "--host", host)


def test_a_port_that_is_taken_and_a_missing_model_are_one_line(server):
    assert "cannot listen" in refusal("absent.plan", "--port", server.address.partition(":")[2])
    [line] = refusal("absent.plan").splitlines()
    assert "absent.plan" in line


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]"}, 200),
        ({"Host": "site.example"}, 421),
        ({"Host": "127.0.0.1.site.example"}, 421),
        ({"Host": "["}, 421),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "https://site.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_other_hosts_and_origins_are_refused(server, headers, status):
    response = server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}, headers=headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers


def test_a_key_guards_all_but_the_probes_and_the_page(tiny_plan):
    flags = "--host", "127.0.0.2", "--allow-host", "Models.example"
    with serving(tiny_plan, *flags, TILEFUSE_API_KEY="sesame") as server:
        assert server.openai("sesame").models.list().data
        with pytest.raises(openai.AuthenticationError):
            server.openai("sesam").models.list()
        paths = "/metrics", "/v1/models", "/v2", "/health", "/v2/health/ready", "/"
        statuses = [server.http.get(path, headers={"Host": "models.example"}).status_code for path in paths]
        assert statuses == [401] * 3 + [200] * 3


def test_a_large_body_is_refused_before_it_is_sent(server):
    with contextlib.closing(http.client.HTTPConnection(server.address)) as connection:
        connection.request("POST", "/v1/completions", headers={"Content-Length": 2**21 + 1})
        assert connection.getresponse().status == 413
    assert server.http.post("/v1/completions", content=iter([b" " * 2**20] * 3)).status_code == 413


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"\xff", b"[" * 100_000, b'{"prompt": "\\ud800"}', b'{"prompt": "a", "temperature": NaN}'],
    ids=range(6),
)
def test_a_malformed_body(server, body):
    response = server.http.post("/v1/completions", content=body)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


def test_it_fetches_no_url_and_opens_no_path(server, tmp_path):
    (tmp_path / "schema.json").write_text('{"type": "null"}')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for url in f"http://127.0.0.1:{listener.getsockname()[1]}/a", (tmp_path / "schema.json").as_uri():
            image = [{"type": "image_url", "image_url": {"url": url}}]
            form = {"type": "json_schema", "json_schema": {"schema": {"$ref": url}}}
            for content, more in (image, {}), ("a", {"response_format": form}), ("a", {"model": url}):
                body = {"messages": [{"role": "user", "content": content}], **more}
                assert server.http.post("/v1/chat/completions", json=body).status_code in (400, 404)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert server.http.get("/page/index.html").status_code == 404


def test_no_prompt_is_logged(tiny_plan):
    with serving(tiny_plan) as server:
        server.complete(prompt=SECRET)
        for body in {"prompt": SECRET, "n": SECRET}, {"prompt": "a", "grammar": SECRET}:
            assert server.http.post("/v1/completions", json=body, params={"q": SECRET}).status_code == 400
        server.process.terminate()
        assert (server.status(), server.log(), server.process.stdout.read()) == (0, "", "")
