"""A server under load for a long time."""

from collections import Counter

from tests.real.serving.load import SMALL_POOL, make_cases, run_load
from tests.real.serving.server import save_tiny_plan, serving

WARM_UP, REQUESTS = 2_000, 10_000


def test_no_request_is_lost_and_no_block_or_memory_leaks(tmp_path):
    plan = save_tiny_plan(tmp_path)
    cases = make_cases(plan, 500)
    with serving(plan, *SMALL_POOL) as server:
        run_load(server, cases, range(WARM_UP), malformed=0.1)
        server.wait_until_idle()
        warm = server.metric("process_resident_memory_bytes")
        outcomes = Counter(run_load(server, cases, range(WARM_UP, WARM_UP + REQUESTS), malformed=0.1))
        server.wait_until_idle()
        growth = server.metric("process_resident_memory_bytes") - warm
        print(outcomes, growth)
        assert min(outcomes[name] for name in ("served", "left", "refused")) > REQUESTS / 20
        assert server.metric("tilefuse_preemptions_total") > 0
        assert growth < 500 * REQUESTS  # A request's tokens alone take several times that.
