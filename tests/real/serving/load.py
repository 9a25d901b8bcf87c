"""Many clients at once, with shared prefixes. Some hang up, and some send what must be refused."""

import itertools
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import tilefuse

from tests.real.serving.server import events_of

CLIENTS = 64
# One sequence takes up to 9 of these blocks.
SMALL_POOL = "--kv-blocks", 24, "--kv-block-size", 16
FAULTS = [
    {"prompt": []},
    {"prompt": [1, 999]},
    {"prompt": [1] * 500},
    {"temperature": "hot"},
    {"n": 10_000},
    {"logit_bias": {"999": 1}},
    {"prompt": [[1, 2], [1, 999]]},
    {"grammar": "start: ("},
    {"suffix": "a"},
]


def make_cases(plan, count):
    """Requests, with each choice's tokens and their log-probabilities when it is generated alone."""
    draw, cases = random.Random(0), []
    generator = tilefuse.Generator(tilefuse.Plan.load(plan), threads=1, prefix_cache=False)
    letters = list(range(32, 127))
    prefixes = [draw.choices(letters, k=length) for length in (20, 35, 50, 64)]
    for index in range(count):
        prompt = draw.choice(prefixes) + draw.choices(letters, k=draw.randrange(12))
        options = {"temperature": draw.choice([0, 1]), "frequency_penalty": draw.choice([0, 0.5])}
        length, n = draw.randrange(20, 60), draw.choice([1, 1, 2])
        expected = []
        for seed in range(index, index + n):
            [result] = generator.generate(
                [prompt], max_new_tokens=length, allowed_tokens=letters, logprobs=0, seed=seed, **options
            )
            expected.append([(chr(entry.token), entry.logprob) for entry in result.logprobs])
        body = {"prompt": prompt, "max_tokens": length, "n": n, "seed": index, "logprobs": 0}
        cases.append((body | options | {"allowed_token_ids": letters}, expected))
    return cases


def run_load(server, cases, seeds, malformed=0.0):
    """Gives the outcome of one request for each seed, and fails if any is wrong."""

    def run(seed):
        draw = random.Random(seed)
        body, expected = cases[seed % len(cases)]
        body = body | {"stream": draw.random() < 0.7}
        if draw.random() < malformed:
            cut = json.dumps(body).encode()[: draw.randrange(100)]
            with server.sending(draw.choice([cut, *(body | fault for fault in FAULTS)])) as connection:
                response = connection.getresponse()
                assert response.status == 400 and json.load(response)["error"]["message"]
            return "refused"
        leaves = draw.random() < 0.3
        with server.sending(body) as connection:
            if leaves and not body["stream"]:
                time.sleep(draw.random() / 20)
                return "left"
            response = connection.getresponse()
            assert response.status == 200
            chunks = events_of(response) if body["stream"] else [json.load(response)]
            got = [[] for _ in expected]
            for chunk in itertools.islice(chunks, draw.randrange(15) if leaves else None):
                for choice in chunk["choices"] if chunk else ():
                    got[choice["index"]] += zip(*map(choice["logprobs"].get, ["tokens", "token_logprobs"]))
        assert got == [whole[: len(part)] if leaves else whole for part, whole in zip(got, expected)]
        return "left" if leaves else "served"

    with ThreadPoolExecutor(CLIENTS) as pool:
        return list(pool.map(run, seeds))
