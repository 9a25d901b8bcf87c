"""Two servers behind nginx, with the configuration that the manual gives."""

import contextlib
import grp
import os
import re
import socket
import subprocess
import textwrap

import pytest

from tests.documented import ROOT
from tests.real.serving.load import make_cases, run_load
from tests.real.serving.server import ENDLESS, Endpoint, events_of, serving, wait_until
from tools.environment import ensure_nginx

TEMPORARY = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"


@contextlib.contextmanager
def balancing(replicas, folder):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    page = (ROOT / "docs" / "serving.md").read_text()
    text = textwrap.dedent(re.search(r"^    upstream .*?\n(?=\n\S)", page, re.DOTALL | re.MULTILINE)[0])
    addresses = {"8001": replicas[0].address, "8002": replicas[1].address, "8000": f"127.0.0.1:{port}"}
    text = re.sub(r"127\.0\.0\.1:(\d+)", lambda match: addresses[match[1]], text)
    paths = "".join(f"{name}_temp_path {folder};" for name in TEMPORARY)
    settings = (
        f"daemon off; master_process off; pid {folder}/pid; events {{}} http {{ access_log off; {paths}"
    )
    user = f"user root {grp.getgrgid(0).gr_name};" if os.getuid() == 0 else ""  # Its default may not exist.
    (folder / "nginx.conf").write_text(f"{user}{settings}\n{text}}}")
    with subprocess.Popen([ensure_nginx(), "-e", "stderr", "-c", folder / "nginx.conf"]) as nginx:
        try:
            wait_until(lambda: (folder / "pid").exists() or nginx.poll() is not None)
            yield Endpoint(f"http://127.0.0.1:{port}")
        finally:
            nginx.terminate()


@pytest.fixture
def replicas(tiny_plan):
    with serving(tiny_plan) as first, serving(tiny_plan) as second:
        yield first, second


def test_any_replica_gives_the_same_tokens_and_one_may_leave(tiny_plan, replicas, tmp_path):
    cases = make_cases(tiny_plan, 16)
    with balancing(replicas, tmp_path) as front:
        run_load(front, cases, range(64))
        assert all(replica.metric("tilefuse_steps_total") > 0 for replica in replicas)
        assert front.http.get("/v1/models", headers={"Origin": front.url}).status_code == 200
        assert front.http.get("/v1/models", headers={"Host": "site.example"}).status_code == 421

        # A stream passes as it comes, and so does its client's leaving.
        with front.sending(ENDLESS | {"stream": True}) as connection:
            assert next(events_of(connection.getresponse()))["choices"][0]["text"] == "a"
        for replica in replicas:
            replica.wait_until_idle()

        replicas[0].process.terminate()
        assert "served" in run_load(front, cases, range(64))
        assert replicas[0].status() == 0
