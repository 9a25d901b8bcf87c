"""A request gets the same tokens under any load, and gives back what it took."""

import pytest

from tests.real.serving.load import CLIENTS, SMALL_POOL, make_cases, run_load
from tests.real.serving.server import ENDLESS, serving, wait_until


@pytest.mark.parametrize("flags", [(), ("--speculate", 3, "--prompt-chunk", 7)], ids=["plain", "speculating"])
def test_concurrent_requests_in_a_small_pool_get_the_tokens_that_they_get_alone(tiny_plan, flags):
    cases = make_cases(tiny_plan, CLIENTS)
    with serving(tiny_plan, *SMALL_POOL, *flags) as server:
        assert set(run_load(server, cases, range(CLIENTS))) == {"served", "left"}
        assert "refused" in run_load(server, cases, range(CLIENTS, 3 * CLIENTS), malformed=0.2)
        server.wait_until_idle()
        assert server.metric("tilefuse_preemptions_total") > 0
        assert server.metric("tilefuse_cached_tokens_total") > 0
        assert server.log() == ""


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_blocks(server, stream):
    before = server.metric("tilefuse_decoded_tokens_total")
    with server.sending(ENDLESS | {"stream": stream, "n": 2}):
        wait_until(lambda: server.metric("tilefuse_requests_running") == 2)
        assert 0 < server.metric("tilefuse_kv_cache_usage_ratio") < 1
    server.wait_until_idle()
    assert server.metric("tilefuse_decoded_tokens_total") - before < ENDLESS["max_tokens"]


def test_a_full_queue_refuses_at_once(tiny_plan):
    with serving(tiny_plan, "--max-requests", 2, "--max-sequences", 1) as server:
        with server.sending(ENDLESS), server.sending(ENDLESS):
            wait_until(
                lambda: (
                    server.metric("tilefuse_requests_waiting")
                    == 1
                    == server.metric("tilefuse_requests_running")
                )
            )
            response = server.http.post("/v1/completions", json={"prompt": "a"})
            assert (response.status_code, response.headers["retry-after"]) == (429, "1")
            assert server.http.get("/health").status_code == 200
        server.wait_until_idle()
        assert server.complete(prompt="a")["usage"]["prompt_tokens"] == 2
